"""What the server refuses, and how it says so."""

import contextlib
import copy
import json
import random

import anthropic
import openai
import pytest
from servers import CHAT, HELLO, serving, until
from test_serve_dialects import CHAT_TOOLS, MESSAGE_TOOLS, RESPONSE_TOOLS

from gatefuse.llm import Model
from gatefuse.serve import _bodies, application

COMPLETIONS, RESPONSES, MESSAGES = "/v1/completions", "/v1/responses", "/v1/messages"
GOOD = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    COMPLETIONS: {"prompt": "hello", "max_tokens": 1},
    RESPONSES: {"input": "hello", "max_output_tokens": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
    f"{MESSAGES}/count_tokens": {"messages": HELLO},
    "/tokenize": {"content": "hello"},
    "/detokenize": {"tokens": [1]},
}
OWN_PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def model(served_file):
    return Model(served_file, device="cpu", threads=1, context=1024)


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as running:
        yield running


@pytest.fixture(scope="module")
def guarded(model):
    with serving(model, keys=["first", "second"], hosts=["Box.test"], origins=[OWN_PAGE]) as running:
        yield running


def message_of(response, path, status):
    assert response.status == status, response.text
    if path.startswith(MESSAGES):
        assert (response.json["type"], set(response.json["error"])) == ("error", {"type", "message"})
    else:
        assert set(response.json["error"]) == {"message", "type", "param", "code"}
    return response.json["error"]["message"]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": definition}}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("path", "change", "cause"),
    [
        (CHAT, {"model": None}, "model: Field required"),
        (CHAT, {"messages": []}, "at least one"),
        (CHAT, {"messages": HELLO * 4097}, "at most 4096"),
        (CHAT, {"messages": [{"role": "pirate", "content": "x"}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user"}]}, "needs a content"),
        (CHAT, {"messages": [{"role": "tool", "content": "x"}]}, "tool_call_id"),
        (CHAT, {"messages": user({"type": "image_url", "image_url": {"url": "data:,"}})}, "only text"),
        (CHAT, {"messages": user({"type": "input_audio"})}, "only text"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities: this server does not"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"functions": [{"name": "x"}]}, "functions"),
        (CHAT, {"grammar": 'root ::= "a"'}, "grammar"),
        (CHAT, {"stop_token_ids": [1]}, "stop_token_ids"),
        (CHAT, {"documents": [{"text": "x"}]}, "documents"),
        (CHAT, {"messages": [HELLO[0] | {"images": ["AA=="]}]}, "images"),
        (RESPONSES, schema({"type": "object"}), "response_format"),
        (RESPONSES, {"n": 2}, "n: "),
        (MESSAGES, {"stop": ["x"]}, "stop: "),
        (MESSAGES, {"messages": [*HELLO, *user()]}, "needs a content"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"max_tokens": 1 << 70}, "max_tokens"),
        (CHAT, {"n": 65}, "n: "),
        (CHAT, {"stop": [""]}, "stop"),
        (CHAT, {"stop": ["x"] * 33}, "at most 32"),
        (CHAT, {"logit_bias": {"288": 1}}, "logit_bias"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools.0.type"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "messages is no option"),
        (CHAT, {"chat_template_kwargs": {"x": nested(70)}}, "64 levels"),
        (CHAT, {"unheard_of": nested(201)}, "recursion limit"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a schema"),
        (CHAT, schema({"type": "nonsense"}) | {"stream": True}, "json_schema"),
        (CHAT, schema({"$ref": "#/nowhere"}), "json_schema"),
        (CHAT, schema(nested(70)), "64 levels"),
        (CHAT, schema({"const": "x" * 300_000}), "json_schema"),
        (COMPLETIONS, {"prompt": ""}, "at least one token"),
        (COMPLETIONS, {"prompt": [288]}, "0 to 287"),
        (COMPLETIONS, {"prompt": HELLO}, "expected a string"),
        (COMPLETIONS, {"prompt": ["x"] * 33, "n": 2}, "at most 64"),
        (COMPLETIONS, {"echo": True}, "echo"),
        (COMPLETIONS, {"suffix": "x"}, "suffix"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        (RESPONSES, {"input": HELLO * 4097}, "at most 4096"),
        (RESPONSES, {"input": user({"type": "input_image"})}, "only text"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools.0.type"),
        (MESSAGES, {"max_tokens": None}, "max_tokens: Field required"),
        (MESSAGES, {"messages": user(IMAGE)}, "'image'"),
        (
            MESSAGES,
            {"messages": user({"type": "tool_result", "tool_use_id": "x", "content": [IMAGE]})},
            "only text",
        ),
        (MESSAGES, {"messages": [*HELLO, {"role": "assistant", "content": "{"}]}, "continuing"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0.type"),
        ("/detokenize", {"tokens": [-1]}, "0 to 287"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_400_with_the_cause(server, path, change, cause):
    assert cause in message_of(server.ask(path, GOOD[path] | change), path, 400)


@pytest.mark.parametrize("path", GOOD)
def test_a_body_must_be_a_json_object(server, path):
    assert server.ask(path, GOOD[path] | {"user": None, "unheard_of": 1}).status == 200
    for body in (b"", b"{", b"[]", b"\xff", b'{"a": NaN}', b'{"model": "\\ud800"}', b"[" * 100_000):
        assert "body" in message_of(server.ask(path, body), path, 400)


def test_no_value_of_any_field_is_the_servers_fault(server):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    turns = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "x"},
    ]
    items = [{"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}, *HELLO]
    common = {
        "seed": 1,
        "top_k": 1,
        "logit_bias": {"1": 1},
        "stream": False,
        "chat_template_kwargs": {"a": 1},
    }
    fuller = {
        CHAT: {
            "messages": [*user({"type": "text", "text": "x"}), *turns],
            "tools": CHAT_TOOLS,
            "tool_choice": "required",
        },
        COMPLETIONS: {
            "prompt": [[1], [2]],
            "stop": ["x"],
            "logprobs": 1,
            "n": 1,
            **schema({"type": "string"}),
        },
        RESPONSES: {
            "input": items,
            "tools": RESPONSE_TOOLS,
            "text": {"format": {"type": "text"}},
            "metadata": {},
        },
        MESSAGES: {"tools": MESSAGE_TOOLS, "tool_choice": {"type": "tool", "name": "weather"}, "system": "x"},
    }
    values = [
        None,
        True,
        -1,
        1 << 80,
        1e300,
        "",
        "x",
        "\0",
        [],
        [[]],
        [None],
        {},
        {"type": []},
        [{"type": {}}],
    ]

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    chance, statuses = random.Random(1), set()
    for path in list(fuller) * 100:
        body = copy.deepcopy(GOOD[path] | common | fuller[path])
        holder, key = chance.choice([place for place in places(body) if "tokens" not in str(place[1])])
        holder[key] = chance.choice(values)
        response = server.ask(path, body)
        assert response.status in (200, 400), (json.dumps(body), response.text)
        statuses.add(response.status)
    assert statuses == {200, 400}
    until(server.is_idle)


def test_a_conversation_past_the_context_is_refused_with_both_sizes(server):
    messages = [{"role": "user", "content": "x" * 2000}]
    sizes = (
        f"prompt is too long: it has {len(server.model.encode(messages))} tokens, and the context holds 1024"
    )
    with pytest.raises(openai.BadRequestError, match=sizes) as caught:
        server.openai().chat.completions.create(model="any", messages=messages, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        server.anthropic().messages.create(model="any", messages=messages, max_tokens=1)


def test_a_large_body_is_refused_without_being_read(server):
    announced = server.ask(MESSAGES, b"", {"content-length": str(_bodies.BODY_BYTES + 1)})
    assert "larger" in message_of(announced, MESSAGES, 413)
    assert "larger" in message_of(server.ask(CHAT, iter([b" " * (1 << 20)] * 17)), CHAT, 413)


def test_a_body_that_does_not_come_gives_its_place_back(server, monkeypatch):
    with contextlib.closing(server.send(CHAT, b"{", {"content-length": "9"})):
        until(lambda: server.metrics()["open_answers"] == 1)
    until(server.is_idle)
    monkeypatch.setattr(_bodies, "BODY_SECONDS", 0.01)
    assert "did not arrive" in message_of(server.ask(CHAT, b"{", {"content-length": "9"}), CHAT, 408)


def test_all_bodies_together_have_a_limit(server, monkeypatch):
    monkeypatch.setattr(_bodies, "ALL_BODIES_BYTES", 1000)
    body = GOOD["/tokenize"] | {"padding": "x" * 600}
    with contextlib.closing(server.send(CHAT, b" " * 600, {"content-length": "700"})):
        until(lambda: server.metrics()["open_answers"] == 1)
        assert "bodies" in message_of(server.ask("/tokenize", body), CHAT, 429)
    until(server.is_idle)
    assert [server.ask("/tokenize", body).status for _ in range(2)] == [200, 200]


def test_unknown_paths_and_methods_get_the_dialects_shape(server):
    message_of(server.ask("/v1/embeddings", {}), CHAT, 404)
    message_of(server.ask("/v1/models/other", headers={"anthropic-version": "2023-06-01"}), MESSAGES, 404)
    message_of(wrong := server.ask(MESSAGES), MESSAGES, 405)
    assert wrong.getheader("allow") == "POST"


def test_only_the_page_and_health_need_no_key(guarded, model):
    routes = application(model, "small").routes
    assert len(routes) > len(GOOD)
    for path in (route.path.replace("{name:path}", "small") for route in routes):
        is_open = path in ("/", "/chat.css", "/chat.js", "/health")
        for wrong in (
            {},
            {"authorization": "Bearer firs"},
            {"x-api-key": "é"},
            {"authorization": "Basic first"},
        ):
            assert guarded.ask(path, GOOD.get(path), wrong).status == (200 if is_open else 401), path
        for right in ({"authorization": "bearer first"}, {"x-api-key": "second"}):
            assert guarded.ask(path, GOOD.get(path), right).status == 200, path
    with pytest.raises(openai.AuthenticationError):
        guarded.openai("wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        guarded.anthropic("wrong").models.list()


@pytest.mark.parametrize(
    "options", [{"keys": [""]}, {"keys": "secret"}, {"origins": OWN_PAGE}, {"queue": -1}]
)
def test_options_that_would_open_the_server_are_refused(model, options):
    with pytest.raises(ValueError, match=r"key|origins|queue"):
        application(model, "small", **options)


def test_keys_do_not_share_prefixes(guarded):
    def cached(key):
        usage = guarded.openai(key).completions.create(model="any", prompt=[7] * 300, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached(key) for key in ("first", "first", "second", "second")] == [0, 299, 0, 299]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"host": "box.TEST"}, 200),
        ({"host": "other.test"}, 403),
        ({"host": "localhost.other.test"}, 403),
        ({"host": "other.test", "origin": "http://other.test"}, 403),
        ({"host": "box.test:1", "origin": "http://box.test:1"}, 200),
        ({"host": "box.test:1", "origin": "http://box.test:2"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": OWN_PAGE}, 200),
        ({"origin": OWN_PAGE + "0"}, 403),
    ],
)
def test_foreign_hosts_and_origins_are_refused(guarded, headers, status):
    for path in ("/", COMPLETIONS):
        assert guarded.ask(path, GOOD.get(path), headers | {"x-api-key": "first"}).status == status


def test_only_a_listed_page_may_read_across_origins(server, guarded):
    asking = {
        "origin": OWN_PAGE,
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    allowed, refused = (one.ask(CHAT, headers=asking, method="OPTIONS") for one in (guarded, server))
    assert (allowed.status, allowed.getheader("access-control-allow-origin")) == (200, OWN_PAGE)
    assert (refused.status, refused.getheader("access-control-allow-origin")) == (403, None)
