"""Each dialect through its official client, with an engine that says what the test wants."""

import json
import threading

import anthropic
import openai
import pytest
from servers import CHAT, HELLO, scripted

from gatefuse.llm._prompts import Question
from gatefuse.llm._template import ChatTemplate
from gatefuse.serve._openai import ChoicesWriter

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Of a city.", "parameters": CITY}
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]
RESPONSE_TOOLS = [{"type": "function", **WEATHER}]
MESSAGE_TOOLS = [{"name": "weather", "description": "Of a city.", "input_schema": CITY}]
# The second is so long that it comes in pieces.
ARGUMENTS = [{"city": "Zürich"}, {"city": "Llan" + "fair" * 300}]
CALLS = "\n".join(
    f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': one}, ensure_ascii=False)}\n</tool_call>"
    for one in ARGUMENTS
)
ANSWER = f"<think>Hm…</think>I look.{CALLS}"
STEPS = pytest.mark.parametrize("step", [1, 7, 10000])

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says the client of /v1/completions


@pytest.fixture(scope="module")
def server(served_file):
    with scripted(served_file) as running:
        yield running


@pytest.fixture
def script(server):
    server.script.say("hello")
    return server.script


@STEPS
def test_chat_gives_thinking_text_and_calls_alike_streamed_and_whole(server, script, step):
    script.say(ANSWER, step=step)
    client, request = server.openai(), {"model": "any", "messages": HELLO, "tools": CHAT_TOOLS}
    whole = client.chat.completions.create(**request)
    chunks = list(
        client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    )
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)

    for completion in (whole, state.get_final_completion()):
        (choice,) = completion.choices
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm…", "I look.")
        calls = choice.message.tool_calls
        assert [json.loads(call.function.arguments) for call in calls] == ARGUMENTS
        assert ({call.function.name for call in calls}, len({call.id for call in calls})) == ({"weather"}, 2)
        assert (choice.finish_reason, completion.model) == ("tool_calls", "small")
        usage = completion.usage
        assert usage.prompt_tokens == len(script.requests[-1].prompt)
        assert usage.completion_tokens == len(server.model.tokenizer.encode(ANSWER))
        assert usage.prompt_tokens_details.cached_tokens == 2
        assert usage.completion_tokens_details.reasoning_tokens == 1 + len("Hm…".encode())
    indices = [call.index for chunk in chunks[:-1] for call in chunk.choices[0].delta.tool_calls or []]
    assert indices[:3] == [0, 1, 1]


@STEPS
def test_responses_give_thinking_text_and_calls_alike_streamed_and_whole(server, script, step):
    script.say(ANSWER, step=step)
    client, request = server.openai(), {"model": "any", "input": "hello", "tools": RESPONSE_TOOLS}
    with client.responses.stream(**request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    for response in (client.responses.create(**request), streamed):
        thinking, _, *calls = response.output
        assert (thinking.content[0].text, response.output_text) == ("Hm…", "I look.")
        assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
        assert {one.status for one in (response, *response.output)} == {"completed"}
        assert response.usage.input_tokens_details.cached_tokens == 2
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [""] * 4
    for event in events:
        if event.type.endswith(".delta"):
            deltas[event.output_index] += event.delta
    assert deltas == ["Hm…", "I look.", *(call.arguments for call in calls)]


@STEPS
def test_messages_give_thinking_text_and_calls_alike_streamed_and_whole(server, script, step):
    script.say(ANSWER, step=step)
    client = server.anthropic()
    request = {"model": "any", "messages": HELLO, "tools": MESSAGE_TOOLS, "thinking": {"type": "adaptive"}}
    with client.messages.stream(**request, max_tokens=5000) as stream:
        streamed = stream.get_final_message()
    for message in (client.messages.create(**request, max_tokens=5000), streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, [call.input for call in calls]) == ("Hm…", "I look.", ARGUMENTS)
        assert (message.stop_reason, message.usage.cache_read_input_tokens) == ("tool_use", 2)
        assert message.usage.input_tokens + 2 == len(script.requests[-1].prompt)
    assert client.messages.count_tokens(**request).input_tokens == len(script.requests[-1].prompt)


def test_a_call_that_is_cut_is_never_given_as_whole(server, script):
    script.say(CALLS[:-30], ending="max_tokens")
    client = server.openai()
    (choice,) = client.chat.completions.create(model="any", messages=HELLO, tools=CHAT_TOOLS).choices
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("length", 1)
    assert "fairfair" in choice.message.content
    *_, last = client.responses.create(model="any", input="hello", tools=RESPONSE_TOOLS, stream=True)
    calls = [item.status for item in last.response.output if item.type == "function_call"]
    assert (last.type, calls) == ("response.incomplete", ["completed", "incomplete"])


def test_a_conversation_goes_on_after_a_call_that_was_cut(server, script):
    script.say(CALLS[:-30], ending="max_tokens")
    client = server.openai()
    *_, last = client.responses.create(model="any", input="hello", tools=RESPONSE_TOOLS, stream=True)
    cut = last.response.output[1]
    call = {"id": "a", "function": {"name": cut.name, "arguments": cut.arguments}}
    for path, body in (
        ("/v1/responses", {"input": [*HELLO, cut.model_dump(), *HELLO]}),
        (CHAT, {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO]}),
    ):
        assert server.ask(path, body).status == 200
        assert json.dumps({"invalid_json": cut.arguments}) in script.prompt


def test_only_allowed_tools_are_offered(server, script):
    client, clock = server.openai(), {"type": "function", "name": "clock"}

    def chat(name):
        allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": name}}]}
        tools = [*CHAT_TOOLS, {"type": "function", "function": {"name": "clock"}}]
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        client.chat.completions.create(model="any", messages=HELLO, tools=tools, tool_choice=choice)

    def respond(name):
        choice = {"type": "allowed_tools", "mode": "auto", "tools": [clock | {"name": name}]}
        client.responses.create(model="any", input="hi", tools=[*RESPONSE_TOOLS, clock], tool_choice=choice)

    for ask in (chat, respond):
        ask("clock")
        assert ("clock" in script.prompt, "weather" in script.prompt) == (True, False)
        with pytest.raises(openai.BadRequestError, match="got 'other'"):
            ask("other")


def test_a_tools_examples_reach_the_model(server, script):
    tools = [MESSAGE_TOOLS[0] | {"input_examples": [{"city": "Tromsø"}]}]
    server.anthropic().messages.create(model="any", messages=HELLO, tools=tools, max_tokens=9)
    assert "Tromsø" in script.prompt


def test_llama_servers_name_for_the_most_tokens_is_taken(server, script):
    for path, body in ((CHAT, {"messages": HELLO}), ("/v1/completions", {"prompt": "x"})):
        server.ask(path, body | {"n_predict": 7})
        assert script.requests[-1].max_tokens == 7


def test_a_prompt_is_tokenized_once_for_all_its_answers(server, script, monkeypatch):
    asked, ids = [], Question.ids
    monkeypatch.setattr(Question, "ids", lambda question: asked.append(question) or ids(question))
    assert (len(server.ask(CHAT, {"messages": HELLO, "n": 5}).json["choices"]), len(asked)) == (5, 1)


def test_log_probabilities_are_written_outside_the_event_loop(server, script, monkeypatch):
    monkeypatch.setattr(ChoicesWriter, "whole", lambda _: {"thread": threading.get_ident()})
    loop, other = (server.ask(CHAT, {"messages": HELLO, "logprobs": on}).json for on in (False, True))
    assert loop["thread"] != other["thread"]


def test_one_requests_options_do_not_spoil_the_template(server, script, monkeypatch):
    source = "{% for one in messages if one.role != hide %}{{ one.content }}{% endfor %}"
    monkeypatch.setattr(server.model.tokenizer, "_template", ChatTemplate(source, {}))
    body = {"messages": [{"role": "system", "content": "Be brief."}, *HELLO]}
    asked = [server.ask(CHAT, body | {"chat_template_kwargs": {"hide": role}}) for role in ("system", "")]
    assert [response.status for response in asked] == [400, 200]


def test_a_model_with_channels_gets_an_effort_that_it_knows(server, script, monkeypatch):
    tokenizer = server.model.tokenizer
    template = ChatTemplate("{{ messages[0].content }} {{ reasoning_effort }}", {})
    monkeypatch.setattr(tokenizer, "_template", template)
    for markers, expected in (([], "none max medium"), ([tokenizer.bos], "low high medium")):
        monkeypatch.setattr(tokenizer._vocabulary, "channel_markers", markers)
        for effort, word in zip(("none", "max", "medium"), expected.split(), strict=True):
            server.ask(CHAT, {"messages": HELLO, "reasoning_effort": effort})
            assert script.prompt.endswith(f"hello {word}")


def test_all_dialects_make_the_same_prompt_of_a_history(server, script):
    def parts(kind, *texts):
        return [{"type": kind, "text": text} for text in texts]

    arguments = json.dumps(ARGUMENTS[0])
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": parts("text", "One", "two")},
        {"role": "assistant", "content": "I look.", "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
        {"role": "system", "content": "It is late."},
        {"role": "user", "content": "And?"},
    ]
    items = [
        chat[1],
        {"role": "user", "content": parts("input_text", "One", "two")},
        {"type": "reasoning", "summary": [], "content": parts("reasoning_text", "Hm")},
        {"type": "message", "role": "assistant", "content": parts("output_text", "I look.")},
        {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": arguments},
        {"type": "function_call_output", "call_id": "call_1", "output": "Rain"},
        *chat[-2:],
    ]
    answer = [
        {"type": "thinking", "thinking": "Hm", "signature": ""},
        *parts("text", "I look."),
        {"type": "tool_use", "id": "call_1", "name": "weather", "input": ARGUMENTS[0]},
    ]
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": parts("text", "Rain")}
    messages = [
        chat[2],
        {"role": "assistant", "content": answer},
        {"role": "user", "content": [result, *parts("text", "It is late.")]},
        chat[-1],
    ]

    server.openai().chat.completions.create(model="any", messages=chat, tools=CHAT_TOOLS)
    prompt = script.prompt
    for text in (
        "system:",
        "Be brief.\n\nBe kind.",
        "One\ntwo",
        "Zürich",
        "Rain",
        "It is late.\n\nAnd?",
        "Of a",
    ):
        assert prompt.count(text) == 1, text
    server.openai().responses.create(model="any", instructions="Be brief.", input=items, tools=RESPONSE_TOOLS)
    assert script.prompt == prompt
    server.anthropic().messages.create(
        model="any",
        system="Be brief.\n\nBe kind.",
        messages=messages,
        tools=MESSAGE_TOOLS,
        thinking={"type": "enabled", "budget_tokens": 1024},
        max_tokens=2000,
    )
    assert script.prompt == prompt


@pytest.mark.parametrize(
    ("path", "body", "thinks"),
    [
        (CHAT, {"messages": HELLO}, True),
        (CHAT, {"messages": HELLO, "reasoning_effort": "none"}, False),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": False}}, False),
        ("/v1/responses", {"input": "hello", "reasoning": {"effort": "high"}}, True),
        ("/v1/responses", {"input": "hello", "reasoning": {"effort": "none"}}, False),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 9}, False),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 9, "thinking": {"type": "adaptive"}}, True),
    ],
)
def test_thinking_is_switched_through_the_template(server, script, path, body, thinks):
    assert server.ask(path, body).status == 200
    assert script.prompt.endswith("</think>") != thinks


@STEPS
def test_a_stop_string_across_tokens_is_never_sent(server, script, step):
    script.say("a END? no; THE END. More", step=step)
    client, stops = server.openai(), ["THE END", "zzz"]
    request = {"model": "any", "messages": HELLO, "stop": stops}
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    texts = {
        "".join(choice.delta.content or "" for choice in chunks),
        client.chat.completions.create(**request).choices[0].message.content,
        client.completions.create(model="any", prompt="x", stop="THE END").choices[0].text,
    }
    with server.anthropic().messages.stream(
        model="any", messages=HELLO, max_tokens=99, stop_sequences=stops
    ) as stream:
        texts.add("".join(stream.text_stream))
        message = stream.get_final_message()
    assert texts == {"a END? no; "}
    assert (chunks[-1].finish_reason, message.stop_reason, message.stop_sequence) == (
        "stop",
        "stop_sequence",
        "THE END",
    )
    assert script.running == 0


@pytest.mark.parametrize(
    ("ending", "reasons"),
    [
        ("end_token", ("stop", "completed", "end_turn")),
        ("max_tokens", ("length", "incomplete", "max_tokens")),
        ("context", ("length", "incomplete", "model_context_window_exceeded")),
    ],
)
@pytest.mark.parametrize("text", ["", "hello"])
def test_each_ending_has_its_reason(server, script, ending, reasons, text):
    script.say(text, ending)
    *_, chunk = server.openai().chat.completions.create(model="any", messages=HELLO, stream=True)
    *_, event = server.openai().responses.create(model="any", input="hello", stream=True)
    with server.anthropic().messages.stream(model="any", messages=HELLO, max_tokens=9) as stream:
        message = stream.get_final_message()
    assert (chunk.choices[0].finish_reason, event.response.status, message.stop_reason) == reasons


def test_tokens_that_pile_up_share_an_event(server, script):
    script.say("abcdefghij" * 10, step=50)
    chunks = server.openai().chat.completions.create(model="any", messages=HELLO, stream=True)
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", *["abcdefghij" * 5] * 2, None]


def test_a_failure_of_the_engine_is_an_error_in_each_dialect(server, script):
    script.say("some text", "failed", failure=RuntimeError("the device is lost"))
    client, request = server.openai(), {"model": "any", "messages": HELLO}
    with pytest.raises(openai.InternalServerError, match="the device is lost"):
        client.chat.completions.create(**request)
    with pytest.raises(openai.APIError, match="the device is lost"):
        list(client.chat.completions.create(**request, stream=True, n=2))
    with pytest.raises(anthropic.APIError, match="the device is lost"):
        list(server.anthropic().messages.create(**request, max_tokens=99, stream=True))
    *_, last = client.responses.create(model="any", input="hello", stream=True)
    assert (last.type, last.response.error.message) == ("response.failed", "the device is lost")
    assert script.running == 0


def test_the_model_is_listed_for_both_clients(server):
    for client in (server.openai(), server.anthropic()):
        assert (
            [model.id for model in client.models.list()] == [client.models.retrieve("small").id] == ["small"]
        )
    assert server.ask("/health").json == {"status": "ok"}


def test_text_goes_to_ids_and_back(server):
    text = "hello Zürich<|stop|>"
    ids = server.ask("/tokenize", {"content": text}).json["tokens"]
    assert ids == server.model.tokenizer.encode(text)
    assert server.ask("/detokenize", {"tokens": ids}).json == {"content": text}
    assert server.ask("/tokenize", {"prompt": text, "parse_special": False}).json["count"] > len(ids)
