"""Tools and JSON schemas with real templates, vocabularies and models."""

import json
import os
from pathlib import Path

import jsonschema
import pytest
from call_samples import CALLS, SAMPLES, markers_of
from vocabularies import vocabulary_with

from gatefuse.llm import CallPiece, Model, Tokenizer
from gatefuse.llm._call_formats import FORMATS
from gatefuse.llm._call_reader import CallReader
from gatefuse.llm._grammar import Grammar
from gatefuse.llm._masks import Masks
from gatefuse.llm._tools import Toolset

MODELS = Path(os.environ["GATEFUSE_MODELS"])
(FOLDER,) = MODELS.glob("*/vendor/llama.cpp/models")
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Its name"}},
    "required": ["city"],
}
TEMPLATES = {
    "Qwen-Qwen3-0.6B": "hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "ibm-granite-granite-4.1": "hermes",
    "ibm-granite-granite-3.3-2B-Instruct": "granite",
    "Qwen3-Coder": "qwen-xml",
    "Qwen3.5-4B": "qwen-xml",
    "openai-gpt-oss-120b": "gpt-oss",
    "google-gemma-4-31B-it": "gemma",
    "GLM-4.6": "glm",
    "GLM-4.7-Flash": "glm",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "deepseek-v3",
    "deepseek-ai-DeepSeek-V3.1": "deepseek-v3.1",
    "deepseek-ai-DeepSeek-V3.2": "deepseek-v3.2",
    "deepseek-ai-DeepSeek-V4": "deepseek-v4",
    "meta-llama-Llama-3.3-70B-Instruct": "llama-json",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-list",
    "Kimi-K2-Thinking": "kimi",
    "LFM2.5-Instruct": "lfm2",
    "LFM2.5-8B-A1B": "lfm2",
    # These know no tools, or write calls in a way that gatefuse does not read.
    "google-gemma-2-2b-it": "hermes",
    "microsoft-Phi-3.5-mini-instruct": "hermes",
    "MiniMax-M3": "hermes",
}


def tool(name, description):
    return {"type": "function", "function": {"name": name, "description": description, "parameters": CITY}}


def source_of(template):
    return (FOLDER / f"templates/{template}.jinja").read_text()


@pytest.mark.parametrize(("template", "form"), TEMPLATES.items())
def test_the_calls_that_a_template_writes_are_read_back(template, form):
    markers = markers_of(form)
    tokenizer = Tokenizer(vocabulary_with(markers), source_of(template))
    assert tokenizer._history.format is FORMATS[form]

    def prompt(text):
        calls = [
            {"id": name, "function": {"name": name, "arguments": json.dumps(one)}} for name, one in CALLS
        ]
        messages = [
            {"role": "user", "content": "Question"},
            {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": calls},
            *(
                {"role": "tool", "tool_call_id": name, "content": f"Of {name}: {text}"}
                for name, _ in CALLS[::-1]
            ),
        ]
        return tokenizer.encode_chat(messages, tools=[tool(name, f"Purpose {text}") for name, _ in CALLS])

    ids, forged, whole = prompt("x"), prompt("".join(markers)), set(tokenizer._whole.values())
    assert [number for number in forged if number in whole] == [number for number in ids if number in whole]
    text = tokenizer.decode(ids)
    assert "Purpose" in text and text.index("Oslo") < text.index("Of look:") < text.index("Of look_up:")

    # Llama's calls count only at the start of an answer.
    answers = text.split("<|end_header_id|>") if form == "llama-json" else [text[text.index("Question") :]]
    tools, read = Toolset([tool(name, "") for name, _ in CALLS]), []
    for answer in answers:
        reader = CallReader(tokenizer, [], FORMATS[form], tools, False)
        pieces = [piece for number in tokenizer.encode(answer) for piece in reader.feed(number)]
        read += [(one.name, json.loads(one.arguments)) for one in pieces if isinstance(one, CallPiece)]
    assert read == CALLS


@pytest.mark.parametrize(
    ("vocabulary", "template", "written"),
    [
        ("gemma-4", "google-gemma-4-31B-it", '<|tool_call>call:look{"city": "Zürich 😀"}<tool_call|>'),
        (
            "llama-spm",
            "Qwen-Qwen3-0.6B",
            "<think>a < b</think>\n\n" + SAMPLES["hermes"].replace(', "days": [1, 2]', ""),
        ),
    ],
    ids=["gemma-4", "llama-spm"],
)
def test_a_grammar_takes_a_real_vocabulary_s_own_tokens(vocabulary, template, written):
    tokenizer = Tokenizer.from_gguf(
        FOLDER / f"ggml-vocab-{vocabulary}.gguf", chat_template=source_of(template)
    )
    grammar = Grammar(tokenizer)
    grammar.allow_calls(tokenizer._history.format, Toolset([tool(name, "") for name, _ in CALLS], "required"))
    matcher = Masks(tokenizer).matcher(grammar.text([]), "tools")
    for number in [*tokenizer.encode(written, add_bos=False), min(tokenizer.end_tokens)]:
        assert int.from_bytes(matcher.compute_bitmask(), "little") >> number & 1, tokenizer.decode([number])
        assert matcher.consume_token(number)


def test_smollm2_which_knows_no_tools_keeps_to_schemas():
    model, greedy = Model(MODELS / "smollm2.gguf", context=512), {"temperature": 0, "max_tokens": 48}
    schema = CITY | {"additionalProperties": False}
    answer = json.loads(model.generate("What is the capital of France?", json_schema=schema, **greedy))
    assert answer == {"city": "Paris"}
    weather = tool("get_weather", "Gives the weather in a city")
    reply = model.stream(
        "What is the weather in Rome?", tools=[weather], tool_choice=weather, **greedy
    ).wait()
    jsonschema.validate(json.loads(reply.tool_calls[0].arguments), schema)


def test_granite_calls_a_tool_and_uses_its_result():
    model = Model(MODELS / "granite.gguf", context=1024)
    options = {
        "tools": [tool("get_weather", "Gives the weather in a city")],
        "temperature": 0,
        "max_tokens": 48,
    }
    messages = [{"role": "user", "content": "What is the weather in Rome?"}]
    reply = model.stream(messages, tool_choice="required", **options).wait()
    [call] = reply.tool_calls
    assert (reply.ending, json.loads(call.arguments)) == ("tool_calls", {"city": "Rome"})
    messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'}]
    assert "23" in model.generate(messages, **options)
