"""Over HTTP, the settings do what they do in Python."""

import json

import pytest
from servers import CHAT, HELLO, serving

from gatefuse.llm import Model

SEEDED = {"seed": 3, "temperature": 1.5, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 40}
SEEDED["logit_bias"] = ONLY_TEXT = dict.fromkeys(range(262, 288), -100)
SCHEMA = {
    "type": "object",
    "properties": {"side": {"enum": ["left", "right"]}},
    "required": ["side"],
    "additionalProperties": False,
}
SIDES = [{"side": "left"}, {"side": "right"}]

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says the client of /v1/completions


@pytest.fixture(scope="module")
def server(served_file):
    with serving(Model(served_file, device="cpu", threads=1, batch_invariant=True)) as running:
        yield running


def texts_of(server, **settings):
    choices = server.ask(CHAT, {"messages": HELLO} | settings).json["choices"]
    return [choice["message"]["content"] for choice in choices]


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 4},
        {"temperature": 0.3},
        {"top_k": 2},
        {"top_p": 0.2},
        {"min_p": 0.6},
        {"repetition_penalty": 0.2},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"logit_bias": ONLY_TEXT | {70: 5}},
        {"max_tokens": 3},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_setting_reaches_the_sampler(server, change):
    assert texts_of(server, **SEEDED | change) == [server.model.generate("hello", **SEEDED | change)]
    assert texts_of(server, **SEEDED | change) != texts_of(server, **SEEDED)


def test_ignore_eos_goes_past_the_end(server):
    body = {"prompt": "hello", "max_tokens": 5, "logit_bias": {263: 100}}
    counts = [server.ask("/v1/completions", body | {"ignore_eos": on}).json["usage"] for on in (False, True)]
    assert [usage["completion_tokens"] for usage in counts] == [0, 5]


def test_n_gives_answers_with_seeds_of_their_own(server):
    expected = [server.model.generate("hello", **SEEDED | {"seed": seed}) for seed in (3, 4, 5)]
    assert texts_of(server, n=3, **SEEDED) == expected
    streamed = [""] * 3
    for chunk in server.openai().chat.completions.create(
        model="any", messages=HELLO, n=3, stream=True, extra_body=SEEDED
    ):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == expected


def test_completions_take_texts_and_ids_and_lists_of_them(server):
    client, ids = server.openai(), server.model.tokenizer.encode("12 hello")
    first, second = server.model.generate(["hello", "12 hello"], raw=True, temperature=0, max_tokens=16)
    for prompt, expected in [("hello", [first]), (ids, [second]), ([ids, ids], [second] * 2)]:
        completion = client.completions.create(model="any", prompt=prompt, temperature=0)
        assert [choice.text for choice in completion.choices] == expected
    completion = client.completions.create(model="any", prompt=["hello", "12 hello"], temperature=0, n=2)
    assert [choice.text for choice in completion.choices] == [first, first, second, second]
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (1 + len(ids), 64)


def test_log_probabilities_are_the_models(server):
    reply = server.model.stream("hello", **SEEDED, log_probabilities=3).wait()
    expected = [(token.value, list(token.likeliest.values())) for token in reply.log_probabilities]
    client, request = server.openai(), {"model": "any", "top_logprobs": 3, "extra_body": SEEDED}
    whole = (
        client.chat.completions.create(messages=HELLO, logprobs=True, **request).choices[0].logprobs.content
    )
    chunks = client.chat.completions.create(messages=HELLO, logprobs=True, stream=True, **request)
    streamed = [one for chunk in chunks if (some := chunk.choices[0].logprobs) for one in some.content]
    response = client.responses.create(input="hello", max_output_tokens=40, **request)
    for tokens in (whole, streamed, response.output[0].content[0].logprobs):
        assert [(one.logprob, [top.logprob for top in one.top_logprobs]) for one in tokens] == expected
        assert b"".join(bytes(one.bytes) for one in tokens).decode(errors="replace").lstrip() == reply.text

    prompt = server.model.encode("hello")
    old = (
        client.completions.create(model="any", prompt=prompt, logprobs=3, extra_body=SEEDED)
        .choices[0]
        .logprobs
    )
    assert old.token_logprobs == [value for value, _ in expected]
    assert [top[token] for token, top in zip(old.tokens, old.top_logprobs, strict=True)] == old.token_logprobs


def test_a_schema_binds_in_each_dialect(server):
    client, named = server.openai(), {"name": "side", "schema": SCHEMA}
    plain = {"model": "any", "extra_body": {"temperature": 0, "reasoning_effort": "none"}}
    chat = client.chat.completions.create(
        messages=HELLO, response_format={"type": "json_schema", "json_schema": named}, **plain
    )
    response = client.responses.create(
        input="hello",
        text={"format": {"type": "json_schema", **named}},
        reasoning={"effort": "none"},
        **plain,
    )
    message = server.anthropic().messages.create(
        messages=HELLO,
        max_tokens=999,
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
        **plain,
    )
    for text in (chat.choices[0].message.content, response.output_text, message.content[0].text):
        assert json.loads(text) in SIDES
    (text,) = texts_of(server, response_format={"type": "json_object"}, max_tokens=3, reasoning_effort="none")
    assert text.startswith("{")


def test_a_forced_call_follows_its_schema_in_each_dialect(server):
    client, tool = server.openai(), {"name": "turn", "parameters": SCHEMA}
    plain = {
        "model": "any",
        "extra_body": {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}},
    }
    chat = client.chat.completions.create(
        messages=HELLO,
        tools=[{"type": "function", "function": tool}],
        tool_choice="required",
        parallel_tool_calls=False,
        **plain,
    )
    response = client.responses.create(
        input="hello",
        tools=[{"type": "function", **tool}],
        tool_choice={"type": "function", "name": "turn"},
        **plain,
    )
    message = server.anthropic().messages.create(
        messages=HELLO,
        max_tokens=999,
        tools=[{"name": "turn", "input_schema": SCHEMA}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        **plain,
    )
    (first,), (second,), (third,) = chat.choices[0].message.tool_calls, response.output, message.content
    for arguments in (json.loads(first.function.arguments), json.loads(second.arguments), third.input):
        assert arguments in SIDES
