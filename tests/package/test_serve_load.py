"""Clients that leave, stall and crowd."""

import contextlib
import socket

import pytest
from servers import CHAT, HELLO, scripted, serving, until, write_model

from gatefuse.llm import Model
from gatefuse.serve import _delivery

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "hello", "max_tokens": 30000, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(served_file):
    return Model(served_file, device="cpu", threads=1, sequences=1)


@pytest.fixture
def server(model):
    with serving(model, queue=2) as running:
        yield running


def count(server, name):
    return server.model.statistics()[name]


@pytest.mark.parametrize("stream", [False, True])
def test_work_ends_when_its_client_leaves(server, stream):
    start = count(server, "generated_tokens")
    with contextlib.closing(server.send(COMPLETIONS, ENDLESS | {"stream": stream})):
        until(lambda: count(server, "generated_tokens") > start)
        with contextlib.closing(server.send(COMPLETIONS, ENDLESS | {"stream": stream, "n": 2})):
            until(lambda: server.metrics()["open_answers"] == 3 and count(server, "waiting") >= 2)
        until(lambda: server.metrics()["open_answers"] == 1 and count(server, "waiting") == 0)
    until(server.is_idle)
    assert count(server, "generated_tokens") - start < 30000

    steps, read = count(server, "steps"), count(server, "prompt_tokens")
    with contextlib.closing(server.send(COMPLETIONS, {"prompt": [9 + stream] * 30000, "stream": stream})):
        until(lambda: count(server, "prompt_tokens") > read)
    until(server.is_idle)
    assert count(server, "steps") - steps < 30000 // 1024
    assert server.metrics()["requests_total499"] == 3


def test_a_full_queue_gets_429(server):
    assert server.ask(COMPLETIONS, {"prompt": "x", "n": 4}).status == 400
    with contextlib.closing(server.send(COMPLETIONS, ENDLESS | {"n": 2})):
        until(lambda: server.metrics()["open_answers"] == 2)
        assert server.ask(COMPLETIONS, {"prompt": "x", "n": 2}).status == 429
        with contextlib.closing(server.send(COMPLETIONS, ENDLESS)):
            until(lambda: server.metrics()["open_answers"] == 3)
            full = server.ask("/v1/messages", {"messages": HELLO, "max_tokens": 1})
            assert (full.status, full.getheader("retry-after")) == (429, "1")
            assert full.json["error"]["type"] == "rate_limit_error"
            assert server.ask("/health").status == 200
    until(server.is_idle)
    assert server.ask(COMPLETIONS, {"prompt": "x", "n": 3}).status == 200


@contextlib.contextmanager
def not_reading(server):
    """Its events are so large that the sockets' buffers are soon full."""
    body = {"messages": HELLO, "stream": True, "ignore_eos": True, "logprobs": True, "top_logprobs": 32}
    with contextlib.closing(server.send(CHAT, body)) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        until(lambda: count(server, "running"))
        yield connection


def test_a_slow_reader_gives_way_and_goes_on_later(server):
    start = count(server, "generated_tokens")
    with not_reading(server) as slow:
        assert server.ask(COMPLETIONS, {"prompt": "x"}).json["usage"]["completion_tokens"] == 16
        paused = count(server, "generated_tokens")
        assert paused - start < 30000
        response = slow.getresponse()
        while count(server, "generated_tokens") < paused + 200:
            assert response.read(1 << 16)
        response.close()
    until(server.is_idle)


def test_a_reader_that_has_stalled_is_given_up(server, monkeypatch):
    monkeypatch.setattr(_delivery, "TICK_SECONDS", 0.01)
    with not_reading(server):
        until(server.is_idle)
        assert server.metrics()["requests_total499"] == 1


def test_a_silent_stream_is_kept_alive(served_file, monkeypatch):
    monkeypatch.setattr(_delivery, "TICK_SECONDS", 0.005)
    with scripted(served_file) as server:
        server.script.say("", ending=None)
        with contextlib.closing(server.send(CHAT, {"messages": HELLO, "stream": True})) as connection:
            assert connection.getresponse().read(11 * 20) == b": waiting\n\n" * 20


def test_requests_that_do_not_fit_together_all_end_right(served_file):
    model = Model(served_file, device="cpu", threads=1, context=512, cache_tokens=512, batch_invariant=True)
    prompts, settings = [[number] * 120 for number in range(5)], {"temperature": 0, "max_tokens": 150}
    with serving(model) as server:
        choices = server.ask(COMPLETIONS, {"prompt": prompts} | settings).json["choices"]
        until(server.is_idle)
        metrics = server.metrics()
    assert [choice["text"] for choice in choices] == [model.generate(one, **settings) for one in prompts]
    assert metrics["preemptions_total"] > 0
    assert (metrics["requests_total200"], metrics["time_to_first_token_seconds_count"]) == (1, 5)
    assert (metrics["prompt_tokens_total"], metrics["generated_tokens_total"]) == (5 * 120, 5 * 150)
    assert 0 < metrics["time_between_tokens_seconds_count"] < 5 * 150


def test_a_hybrid_models_next_turn_is_cached_though_its_thinking_was_dropped(tmp_path):
    model = Model(
        write_model(tmp_path / "hybrid.gguf", "qwen35moe"), device="cpu", threads=1, batch_invariant=True
    )
    messages = [{"role": "user", "content": "a long question " * 30}]
    with serving(model, keys=["warm", "cold"]) as server:

        def answer(key):
            return server.openai(key).chat.completions.create(
                model="any",
                messages=messages,
                temperature=0,
                max_tokens=12,
                extra_body={"chat_template_kwargs": {"opens_thinking": True}},
            )

        first = answer("warm")
        messages += [first.choices[0].message, *HELLO]
        warm, cold = answer("warm"), answer("cold")
        hits = server.metrics(headers={"x-api-key": "warm"})["cached_prompt_tokens_total"]
    assert warm.choices[0].message.reasoning_content == cold.choices[0].message.reasoning_content != ""
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert hits == warm.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16
