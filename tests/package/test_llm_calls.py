"""Tool calls in generated text, for each family's format."""

import json
import random
from itertools import pairwise

import pytest
from call_samples import CALLS, SAMPLES, SCHEMAS, TOOLS, tokenizer_for
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import vocabulary_with

from gatefuse.llm import CallPiece, Tokenizer
from gatefuse.llm._call_formats import FORMATS
from gatefuse.llm._call_parser import HELD_CHARACTERS, CallParser
from gatefuse.llm._call_reader import CallReader
from gatefuse.llm._tools import Toolset


def summed_up(pieces):
    """The thinking, the text, and each call's name, arguments and whether it is whole."""
    texts, calls = {True: "", False: ""}, []
    for piece in pieces:
        texts[piece.thinking] += piece.text
        if isinstance(piece, CallPiece):
            assert piece.arguments and piece.index in (len(calls) - 1, len(calls))
            before = calls.pop()[1] if piece.index < len(calls) else ""
            calls.append((piece.name, before + piece.arguments, piece.is_last))
    return texts[True], texts[False], calls


def parsed(form, *parts, schemas=SCHEMAS):
    parser = CallParser(FORMATS[form], schemas)
    return summed_up([*(piece for part in parts for piece in parser.feed(part)), *parser.finish()])[1:]


def read(form, *parts, prompt=""):
    """Within each part, markers are their own tokens."""
    tokenizer = tokenizer_for(form)
    reader = CallReader(tokenizer, tokenizer.encode(prompt), FORMATS[form], Toolset(TOOLS), False)
    ids = [number for part in parts for number in tokenizer.encode(part)]
    return summed_up([*(piece for number in ids for piece in reader.feed(number)), *reader.finish()])


def without_space(text):
    return "".join(text.split())


@pytest.mark.parametrize("form", FORMATS)
def test_two_calls_after_thinking(form):
    thought = (
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
        if form == "gpt-oss"
        else "<think>Hm</think>"
    )
    thinking, text, calls = read(form, thought + SAMPLES[form])
    assert (thinking, text) == ("Hm", "")
    assert [(name, json.loads(arguments)) for name, arguments, is_whole in calls if is_whole] == CALLS


@pytest.mark.parametrize("form", FORMATS)
def test_cuts_change_nothing_and_no_text_is_lost(form):
    chance = random.Random(form)
    whole = FORMATS[form].written_calls(CALLS) if form == "gpt-oss" else SAMPLES[form]
    noise = [*"{}[]()\"',:=\\ \n<x1", "\\u00", "é", "word", *FORMATS[form].literals()]
    outcomes = set()
    for _ in range(120):
        text = whole.replace("Oslo", "Oslo" * chance.choice([1, 100]))
        for _ in range(chance.randrange(3)):
            at = chance.randrange(len(text) + 1)
            text = text[:at] + chance.choice(["", *noise]) + text[at + chance.choice([0, 0, 1, 9, 999]) :]
        cuts = [0, *sorted(chance.choices(range(len(text) + 1), k=chance.choice([3, 40, 400]))), len(text)]
        shown, calls = parsed(form, text)
        assert parsed(form, *(text[a:b] for a, b in pairwise(cuts))) == (shown, calls), text
        valid = [json.loads(arguments) for _, arguments, is_whole in calls if is_whole]
        assert all(isinstance(arguments, dict) for arguments in valid)
        assert valid or without_space(shown) == without_space(text)
        for word in ("Oslo", "Lima"):
            assert (shown + json.dumps(valid)).count(word) >= text.count(word), text
        outcomes.add(len(valid))
    assert outcomes >= {0, 1, 2}


def test_the_tokens_of_spelled_thinking_and_calls_change_nothing():
    chance, words = random.Random(1), ["[THINK]", "[/THINK]", "[/TH", " ", "a", '[look(city="a")]']
    thoughts = set()
    for _ in range(60):
        text = "".join(chance.choices(words, k=5))
        parts = [text[at : at + size] for size in [chance.randint(2, 5)] for at in range(0, len(text), size)]
        tokenizer, results = Tokenizer(vocabulary_with(dict.fromkeys(parts, 4))), []
        for texts in (parts, text):
            reader = CallReader(tokenizer, [], FORMATS["llama-python"], Toolset(TOOLS), False)
            ids = [number for part in texts for number in tokenizer.encode(part)]
            results.append(
                summed_up([*(piece for one in ids for piece in reader.feed(one)), *reader.finish()])
            )
        assert results[0] == results[1], text
        thoughts.add(bool(results[0][0]))
    assert thoughts == {False, True}


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6
)


@given(st.dictionaries(st.text(), VALUES, max_size=3), st.booleans())
def test_any_json_arguments_come_back(arguments, is_ascii):
    text = json.dumps({"arguments": arguments, "name": "look"}, ensure_ascii=is_ascii, indent=1)
    shown, [(name, got, _)] = parsed("hermes", f"<tool_call>{text}</tool_call>")
    assert (shown, name, json.loads(got)) == ("", "look", arguments)


@pytest.mark.parametrize("form", [form for form in FORMATS if form != "gpt-oss"])
def test_long_arguments_stream_and_short_ones_wait(form):
    long = "x" * (2 * HELD_CHARACTERS)
    for value, streams in (("x", False), (long, True)):
        parser = CallParser(FORMATS[form], SCHEMAS)
        pieces = parser.feed(SAMPLES[form].partition("Oslo")[0] + value)
        assert [piece.arguments for piece in pieces] == ['{"city": "' + long[:-1]] * streams


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "look", "arguments": {"a": 1, "a": 2}}</tool_call>',
        '<tool_call>{"name": "look", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "look", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "look", "arguments": {"a": ' + "[" * 5000,
        '<tool_call>{"name": "look", "arguments": {}}',
        "Say <tool_ca",
    ],
    ids=lambda text: text[-30:],
)
def test_what_is_no_call_is_text(text):
    assert parsed("hermes", text) == (text, [])


def test_a_call_after_a_malformed_one_counts():
    text = 'One <tool_call>{"name"} two\n<tool_call>{"name": "look", "arguments": "{}"}</tool_call>'
    assert parsed("hermes", text) == ('One <tool_call>{"name"} two', [("look", "{}", True)])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, " a</parameter> b\n", " a</parameter> b\n"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/word"}, "[1]", "[1]"),
        ({"anyOf": [{"$ref": "#/properties/a"}]}, "{'b': [None]}", {"b": [None]}),
    ],
)
def test_the_schema_tells_a_bare_value_s_type(schema, written, value):
    schemas = {"f": {"properties": {"a": schema}, "$defs": {"word": {"type": "string"}}}}
    text = f"<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert json.loads(parsed("qwen-xml", text, schemas=schemas)[1][0][1]) == {"a": value}


def test_a_marker_with_a_token_begins_a_call_only_as_that_token():
    assert read("hermes", *SAMPLES["hermes"]) == ("", SAMPLES["hermes"], [])


def test_granite_may_spell_another_marker():
    spelled = SAMPLES["granite"].replace("<|tool_call|>", "<tool_call>")
    assert read("granite", *spelled) == read("granite", SAMPLES["granite"])
    assert len(read("granite", *spelled)[2]) == 2
    assert read("granite", "[1] is a note") == ("", "[1] is a note", [])


def test_within_a_call_markers_are_text():
    [(_, arguments, _)] = read("hermes", SAMPLES["hermes"].replace("Oslo", "</tool_call><think>"))[2][:1]
    assert json.loads(arguments)["city"] == "</tool_call><think>"


def test_only_some_families_call_from_within_their_thinking():
    assert len(read("qwen-xml", "Hm" + SAMPLES["qwen-xml"], prompt="<think>")[2]) == 2
    assert read("hermes", "Hm" + SAMPLES["hermes"], prompt="<think>")[1:] == ("", [])


def test_json_within_a_text_is_no_call_of_llama_s():
    text = 'Write {"name": "look", "parameters": {}}'
    assert parsed("llama-json", text) == (text, [])


def test_gpt_oss_shows_a_preamble_and_the_text_of_a_broken_header():
    text = "<|channel|>commentary<|message|>One<|end|><|start|>assistant<|channel|>final {two}"
    assert read("gpt-oss", text) == ("", "One{two}", [])


@pytest.mark.parametrize("filling", ["x", " ", "<", "</parameter> ", "<tool_call>", "\\n"])
@pytest.mark.parametrize("form", ["hermes", "qwen-xml"])
def test_the_parser_holds_no_more_than_a_marker_unread(form, filling):
    """It looks only at unread text, so its time is linear."""
    for start in ("", SAMPLES[form].partition("Oslo")[0]):
        parser = CallParser(FORMATS[form], SCHEMAS)
        for character in start + filling * 100:
            parser.feed(character)
            assert parser._scanner.length - parser._scanner.position < len("</tool_call>")
