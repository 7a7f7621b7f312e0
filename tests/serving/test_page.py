"""The chat page, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import scripted, until

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b></div><script>document.title='run'</script>"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # It looks up no name, so it can reach nothing but the server.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[rules, "--no-proxy-server"]
        )


@pytest.fixture(scope="module")
def server(served_file):
    with scripted(served_file, keys=["sesame"]) as running:
        yield running


@pytest.fixture
def page(browser, server):
    page, addresses, errors = browser.new_page(), [], []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("sesame")
    page.get_by_label("API key").press("Enter")
    expect(page.locator("#model")).to_have_text("small")
    yield page
    page.close()
    assert not errors
    assert all(address.startswith(server.url) for address in addresses)


def say(page, text):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_conversation_with_thinking_code_and_the_speed(page, server):
    server.script.say(
        "<think>Let me see</think>Call **it** as `f()`:\n"
        "````python\ndef f():\n    return '```'\n```\n````\nDone"
    )
    say(page, "How?")
    expect(page.locator("footer")).to_have_text(re.compile(r"\d+ tokens, [\d.]+ tokens/s"))
    assert page.locator("pre code").text_content() == "def f():\n    return '```'\n```"
    expect(page.locator(".text > div")).to_have_text(["Call it as f():", "Done"])
    expect(page.get_by_text("Let me see")).to_be_hidden()
    page.get_by_text("Thinking").click()
    expect(page.get_by_text("Let me see")).to_be_visible()

    say(page, "Why?")
    expect(page.locator("footer").nth(1)).to_contain_text("tokens/s")
    assert re.search("How.*Done.*Why", server.script.prompt, re.DOTALL)
    page.get_by_role("button", name="New chat").click()
    say(page, "Who?")
    expect(page.locator("footer")).to_contain_text("tokens/s")
    assert "How" not in server.script.prompt


def test_text_streams_in_and_stop_ends_the_work(page, server):
    server.script.say("So far", ending=None)
    say(page, "Go on")
    expect(page.locator(".text")).to_have_text("So far")
    assert server.script.running == 1
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("footer")).to_have_text("stopped")
    until(lambda: server.script.running == 0)


def test_markup_stays_text(page, server):
    server.script.say(f"<think>{MARKUP}</think>{MARKUP} `{MARKUP}` **{MARKUP}**\n```{MARKUP}\n{MARKUP}")
    say(page, MARKUP)
    expect(page.locator("footer")).to_contain_text("tokens/s")
    assert page.locator("#log").text_content().count(MARKUP) == 6
    server.script.say("", "failed", failure=RuntimeError(MARKUP))
    say(page, "Again")
    expect(page.get_by_role("alert")).to_have_text(MARKUP)
    expect(page.get_by_label("Message")).to_have_value("Again")
    assert (page.locator("body").locator("img, b, script").count(), page.title()) == (0, "gatefuse")
