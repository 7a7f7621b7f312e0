"""Tools and JSON schemas, from the prompt to the reply. The models' weights are random."""

import json
import threading
import time

import jsonschema
import pytest
from call_samples import CALLS, FIRST, SAMPLES, SCHEMAS, TOOLS, markers_of
from native_models import RECIPES
from vocabularies import vocabulary_with
from whole_models import with_vocabulary, write_whole_model

from gatefuse import _native
from gatefuse._llm_command import main
from gatefuse.llm import CallPiece, Chat, Model, Tokenizer
from gatefuse.llm._call_formats import FORMATS
from gatefuse.llm._requests import Request

pytestmark = pytest.mark.filterwarnings("ignore:the context of")

PLAIN = (
    "{% for message in messages %}<|start|>{{ message.role }}:{{ message.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>{% endif %}"
)
SCHEMA = SCHEMAS["look"] | {"additionalProperties": False}
NAMED = {"type": "function", "function": {"name": "look"}}
HERMES = {"<tool_call>": 4, "</tool_call>": 4, "</think>": 4}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.gguf"
    write_whole_model(path, RECIPES["qwen3"], with_vocabulary)
    return path


def loaded(path, markers=HERMES, form=None, device="cpu", **options):
    tokenizer = Tokenizer(vocabulary_with(markers), PLAIN)
    if form is not None:
        tokenizer._history.format = FORMATS[form]
    return Model(path, tokenizer=tokenizer, device=device, context=1024, threads=1, **options)


@pytest.fixture(scope="module")
def model(path):
    return loaded(path)


def biases(model, **by_name):
    return {model.tokenizer._vocabulary.ids[name]: bias for name, bias in by_name.items()}


def saying(model, monkeypatch, text):
    """The next answers are this text."""
    ids = [*model.tokenizer.encode(text), min(model.tokenizer.end_tokens)]

    def request(*arguments, **options):
        guide = _native.Guide()
        masks = [(1 << number).to_bytes(64, "little") for number in ids]
        threading.Thread(target=lambda: list(map(guide.exchange, masks)), daemon=True).start()
        return Request(model._engine(), [1], guide, max_tokens=None, end_tokens=ids[-1:])

    monkeypatch.setattr(model, "_request", request)


def test_two_calls_are_streamed(model, monkeypatch):
    saying(model, monkeypatch, "<think>Hm</think>Wait\n" + SAMPLES["hermes"])
    reply = model.stream("Hi", tools=TOOLS, stop=["Oslo", "it!"])
    pieces = list(reply)
    assert [(piece.index, piece.id) for piece in pieces[-2:]] == list(
        enumerate(call.id for call in reply.tool_calls)
    )
    assert not any(isinstance(piece, CallPiece) for piece in pieces[:-2])
    assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == CALLS
    assert (reply.thinking, reply.text, reply.ending) == ("Hm", "Wait", "tool_calls")
    assert reply.message["tool_calls"][0]["function"] == {"name": "look", "arguments": FIRST}

    single = model.stream("Hi", tools=TOOLS, parallel_tool_calls=False).wait()
    assert ([call.name for call in single.tool_calls], single.ending) == (["look"], "tool_calls")
    none = model.stream("Hi", tools=TOOLS, tool_choice="none").wait()
    assert (none.tool_calls, none.ending) == ([], "end_token")


def test_a_long_call_that_breaks_off_is_text(model, monkeypatch):
    saying(model, monkeypatch, text := SAMPLES["hermes"].partition("Oslo")[0] + "hello" * 60)
    reply = model.stream("Hi", tools=TOOLS)
    assert any(isinstance(piece, CallPiece) for piece in list(reply))
    assert (reply.text, reply.tool_calls, reply.ending) == (text, [], "end_token")


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("form", FORMATS)
def test_a_forced_call_fits_its_schema(path, form, has_tokens):
    model = loaded(path, markers_of(form) if has_tokens or form == "gpt-oss" else {}, form)
    # The instructions would only cost time, with these weights.
    model.tokenizer._history._shows_tools, model.tokenizer._history._own_format = True, FORMATS[form]
    # It does not think, and with "required" it may go on calling until it is cut.
    dislikes = biases(model, a=-100 * (form == "gpt-oss"))  # of "analysis"
    choice = NAMED if has_tokens else "required"
    reply = model.stream(
        "Hi", tools=TOOLS, tool_choice=choice, seed=1, max_tokens=230, logit_bias=dislikes
    ).wait()
    assert reply.tool_calls
    assert (reply.ending, reply.text) == ("tool_calls", "") or (reply.ending, choice) == (
        "max_tokens",
        "required",
    )
    assert not has_tokens or [call.name for call in reply.tool_calls] == ["look"]
    for call in reply.tool_calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name] | {"additionalProperties": False})


def test_answers_fit_a_schema_beside_others(path, device):
    model = loaded(path, device=device, sequences=3, batch_invariant=True)
    free = {"seed": 2, "max_tokens": 40, "ignore_eos": True}
    alone, beside = model.stream("Hi", **free).wait(), model.stream("Hi", **free)
    for text in model.generate(list("abcde"), raw=True, json_schema=SCHEMA, seed=1, temperature=2):
        jsonschema.validate(json.loads(text), SCHEMA)
    assert beside.wait().ids == alone.ids and len(alone.ids) == 40


@pytest.mark.parametrize("opening", ["{# <think> #}", "<think>"])
def test_a_schema_binds_once_the_thinking_ends(path, opening):
    model = Model(path, tokenizer=Tokenizer(vocabulary_with(HERMES), PLAIN + opening), device="cpu")
    likes = biases(model, **{"<think>": 900, "hello": 600, "</think>": 300})
    reply = (
        Chat(model)
        .send(
            "Hi", json_schema={"enum": [[1]]}, logit_bias=likes, presence_penalty=100, frequency_penalty=100
        )
        .wait()
    )
    assert "hello" in reply.thinking
    assert (json.loads(reply.text), reply.ending) == ([1], "end_token")


def test_a_schema_still_binds_after_a_chat_has_made_room(path):
    chat = Chat(Model(path, chat_template=PLAIN, device="cpu", context=96))
    chat.messages += [{"role": "user", "content": "x" * 40}, {"role": "assistant", "content": "y"}]
    assert json.loads(chat.send("Hi", json_schema={"const": "z" * 40}).wait().text) == "z" * 40
    assert len(chat.messages) == 2


def test_a_schema_with_tools_gives_one_or_the_other(model):
    options = {"tools": TOOLS, "json_schema": {"const": 7}, "parallel_tool_calls": False, "seed": 1}
    for bias, ending in ((100, "tool_calls"), (-100, "end_token")):
        reply = model.stream("Hi", logit_bias=biases(model, **{"<tool_call>": bias}), **options).wait()
        assert (reply.ending, reply.text) == (ending, "7" * (bias < 0))


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "colour"}}, "json_schema: the schema cannot be compiled: .*colour"),
        ({"json_schema": {"type": "string", "pattern": "("}}, "a pattern is invalid: unclosed group"),
        ({"json_schema": {"$ref": "#/missing"}}, "cannot be compiled"),
        ({"json_schema": {"not": {"const": 1}, "x-guidance": {"lenient": True}}}, "cannot be compiled"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be compiled"),
        ({"json_schema": {"title": "x" * 300_000}}, "at most 262144 bytes"),
        ({"json_schema": nested(66)}, "at most 64 levels"),
        ({"json_schema": "{}"}, "expected a dict"),
        ({"json_schema": {}, "ignore_eos": True}, "ignore_eos"),
        (
            {"tools": [{"name": "a", "parameters": {"properties": 1}}], "tool_choice": "required"},
            "tools: the schema",
        ),
        ({"tools": TOOLS * 2}, "names that differ"),
        ({"tools": [{"name": "a b"}]}, "expected a name"),
        ({"tools": [{"type": "web_search"}]}, "tools: expected"),
        ({"tools": TOOLS, "raw": True}, "raw prompt"),
        ({"tools": TOOLS[1:], "tool_choice": NAMED}, "one of the tools"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": "any"}, "tool_choice: expected"),
        ({"reasoning_effort": "great"}, "reasoning_effort: expected"),
    ],
)
def test_what_cannot_be_done_is_refused(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        model.stream("Hi", **options)


def test_a_guide_s_thread_ends_with_its_request(model):
    endless = {"raw": True, "json_schema": {"type": "string", "minLength": 900}}
    model.stream("a", max_tokens=2, **endless).wait()
    next(model.stream("a", **endless))
    for thread in threading.enumerate():
        if thread.name == "gatefuse-guide":
            thread.join(30)
            assert not thread.is_alive()


def test_a_slow_grammar_holds_up_no_other_stream(path):
    """After two slow masks, the next never comes."""
    engine, guide = loaded(path, sequences=2, cache_tokens=4096)._engine(), _native.Guide()
    slow = Request(engine, [1], guide, max_tokens=None)
    others = [Request(engine, [2], max_tokens=None) for _ in range(200)]
    for _ in range(3):
        time.sleep(0.2)
        assert guide.exchange(b"\1\0\0\0") == 0
    steps, deadline = engine.native.statistics()["steps"] + 20, time.monotonic() + 30
    while engine.native.statistics()["steps"] < steps:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    others.clear()
    guide.close("too slow")
    while slow.ending is None:
        slow.wait()
    with pytest.raises(ValueError, match="too slow"):
        slow.update.raise_failure()


def test_the_command_takes_a_schema(path, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    (file := tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    command = ["run", str(path), "a", "--raw", "--device", "cpu", "--seed", "1", "--json-schema", str(file)]
    assert main(command) == 0
    jsonschema.validate(json.loads(capsys.readouterr().out), SCHEMA)
    for text, cause in (("{", "Expecting"), ('{"type": "colour"}', "cannot be compiled")):
        file.write_text(text)
        assert main(command) != 0
        assert cause in capsys.readouterr().err


def test_only_one_group_shares_a_prefix(model):
    cached = [
        model.stream([5] * 300, max_tokens=1, cache_group=one).wait().cached_tokens for one in (7, 8, 7)
    ]
    assert cached[:2] == [0, 0] and cached[2] > 0


def test_the_effort_reaches_the_template(path):
    template = "{{ messages[0].content }}{{ reasoning_effort }}{{ enable_thinking }}{{ thinking }}"
    model = Model(path, chat_template=template, device="cpu")
    assert model.tokenizer.decode(model.encode("a", reasoning_effort="low")) == "alowTrueTrue"
    ids = model.encode("a", reasoning_effort="none", template_options={"thinking": 1})
    assert model.tokenizer.decode(ids) == "anoneFalse1"
