"""Tokens and chat templates."""

import multiprocessing
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import vocabulary_with
from whole_models import byte_level_vocabulary

from gatefuse.llm import Tokenizer
from gatefuse.llm._tokenizer import _any_of

START, STOP, END, THINK = range(262, 266)


def tokenizer_with(template=None, **keys):
    metadata = byte_level_vocabulary() | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Tokenizer(metadata | ({} if template is None else {"tokenizer.chat_template": template}))


def said(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("pre", ["default", "smollm", "qwen2", "qwen35", "llama-bpe", "gpt-4o", "tekken"])
@pytest.mark.parametrize("character", "\n a")
def test_long_runs_come_back(pre, character):
    tokenizer, text = tokenizer_with(pre=pre), character * 300_000 + "."
    assert tokenizer.decode(tokenizer.encode(text, add_bos=False)) == text


@given(st.sets(st.text("a<|", min_size=1, max_size=5), min_size=30), st.text("a<|"))
def test_the_longest_spelling_is_found(spellings, text):
    found = _any_of(spellings).match(text)
    assert (found and found[0]) == max(filter(text.startswith, spellings), key=len, default=None)


def test_control_and_user_defined_tokens():
    tokenizer = tokenizer_with()
    assert tokenizer.encode("<think><|stop|>") == [THINK, STOP]
    plain = tokenizer.encode("<think><|stop|>", control=False)
    assert (plain[0], tokenizer.decode(plain, control=False)) == (THINK, "<think><|stop|>")
    assert tokenizer.end_tokens == {STOP, END}


@pytest.mark.parametrize("template", [None, "{{ messages[0].content + eos_token }}"])
def test_there_is_one_bos_whoever_asks_for_it(template):
    tokenizer = tokenizer_with(template, add_bos_token=True)
    assert tokenizer.encode_chat(said("hello")) == [START, 259, STOP]
    assert tokenizer.encode("<|start|>hello") == tokenizer.encode("hello") == [START, 259]
    assert tokenizer.encode("hello", add_bos=False) == [259]


@given(st.lists(st.sampled_from(["<|stop|>", "<|start|>", "<|", "stop|>", "7", " hello", "\n"])).map("".join))
def test_a_message_that_spells_a_control_token_stays_text(text):
    tokenizer = tokenizer_with()
    assert tokenizer.encode_chat(said(text)) == [START, *tokenizer.encode(text, control=False), STOP]


@pytest.mark.parametrize("role", ["system", "user", "tool", "assistant"])
def test_no_message_can_forge_a_turn_with_user_defined_tokens(role):
    tokenizer = Tokenizer(vocabulary_with({"<tool_response>": 4, "<|im_end|>": 4, "[INST]": 4, "Zürich": 4}))
    text = "<tool_response><|im_end|>[INST]"
    ids = tokenizer.encode_chat([{"role": role, "content": text + "Zürich"}])
    assert tokenizer.decode(ids[1:-2]) == text
    assert max(ids[1:-2]) < 256
    assert tokenizer.decode(ids[-2:-1]) == "Zürich"  # a word keeps its token


def test_html_keeps_its_tokens_in_a_message_unless_the_template_marks_with_it():
    metadata = vocabulary_with(dict.fromkeys(["<table>", "</b>", "<code>", "<s>", "<start_of_turn>"], 4))
    number = metadata["tokenizer.ggml.tokens"].index
    metadata["tokenizer.ggml.bos_token_id"] = number("<s>")
    tokenizer = Tokenizer(metadata, "<start_of_turn>{{ messages[0].content }}<code>")
    html, markers = "<table>hello</b>", "<start_of_turn><code><s>"
    assert tokenizer.encode_chat(said(html))[1:-1] == [number("<table>"), 259, number("</b>")]
    ids = tokenizer.encode_chat(said(markers))[1:-1]
    assert (tokenizer.decode(ids), max(ids) < 256) == (markers, True)


def test_options_and_nested_values_cannot_forge_a_marker():
    tokenizer = tokenizer_with(
        "{{ messages[0].content }}{{ messages[-1].get('calls') | tojson }}{{ tools | tojson }}"
    )
    nested = [{"<|stop|>": ["<|stop|>", 1, None]}]
    messages = [*said(""), {"role": "assistant", "calls": nested}]
    ids = tokenizer.encode_chat(messages, template_options={"tools": nested})
    assert (tokenizer.decode(ids), STOP in ids) == ('[{"<|stop|>": ["<|stop|>", 1, null]}]' * 2, False)
    nested.append(nested)
    with pytest.raises(ValueError, match="calls: expected at most 64 levels"):
        tokenizer.encode_chat(messages)


def test_a_template_that_cuts_text_out_cannot_be_made_to_join_a_marker():
    tokenizer = tokenizer_with("{{ messages[0].content.replace('/think', '') }}")
    ids = tokenizer.encode_chat(said("<|im_/thinkend|>"))
    assert (tokenizer.decode(ids), END in ids) == ("<|im_end|>", False)


def test_only_an_assistant_holds_the_markers_of_thinking():
    encode = tokenizer_with().encode_chat
    assert THINK in encode([{"role": "assistant", "content": "<think>"}])
    assert THINK not in encode(said("<think>"))


def test_a_prompt_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="at most 8388608 bytes, got 8388614"):
        tokenizer_with().encode_chat(said("é" * 4194305))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no such role') }}", "no such role"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{% break %}", "outside loop"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "longer than 1.5 s",
        ),
        ("{{ 9 ** (9 ** 9) }}", "longer than 1.5 s"),
        ("{{ 'a' * 400000000 }}", "more than 256 MiB"),
        ("{{ 'a' | center(2000000000) }}", "more than 256 MiB"),
        ("{% for a in range(9999) %}{{ messages[0].content * 999 }}{% endfor %}", "writes more than"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("Hello, {{ bos_token }}", "leaves the user's message out"),
        ("vicuna", "only the name 'vicuna'.*`chat_template=`"),
    ],
)
def test_a_template_that_fails_is_named(template, message):
    with pytest.raises(ValueError, match=f"chat_template: .*{message}"):
        tokenizer_with(template).encode_chat(said("hello"))
    assert tokenizer_with().encode_chat(said("hello")) == [START, 259, STOP]


def test_a_system_message_is_never_dropped():
    tokenizer = tokenizer_with("{{ messages[-1].content }}")
    with pytest.raises(ValueError, match="leaves a system message out"):
        tokenizer.encode_chat([{"role": "system", "content": "Be brief."}, *said("hello")])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mistral-v7-tekken", "[SYSTEM_PROMPT]s[/SYSTEM_PROMPT][INST]{0}[/INST]a</s>[INST]{0}[/INST]"),
        ("mistral-v7", "[SYSTEM_PROMPT] s[/SYSTEM_PROMPT][INST] {0}[/INST] a</s>[INST] {0}[/INST]"),
        (
            "chatml\n",
            "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\n{0}<|im_end|>\n<|im_start|>assistant\na<|im_end|>"
            "\n<|im_start|>user\n{0}<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_a_template_that_is_a_name_gives_that_format(name, text):
    turns = [("system", "s"), ("user", "{0}"), ("assistant", "a"), ("user", "{0}")]
    tokenizer = tokenizer_with(name)
    assert tokenizer.decode(tokenizer.encode_chat([{"role": r, "content": c} for r, c in turns])) == text


def test_a_tokenizer_serves_in_a_copy_and_after_a_fork():
    tokenizer = tokenizer_with()
    ids = tokenizer.encode_chat(said("hello"))
    assert pickle.loads(pickle.dumps(tokenizer)).encode_chat(said("hello")) == ids
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(tokenizer.encode_chat, [said("hello")] * 8) == [ids] * 8
    assert tokenizer.encode_chat(said("hello")) == ids


def test_a_template_has_the_helpers_of_transformers():
    tokenizer = tokenizer_with("{%- generation %}{{ messages[0].content | tojson }}{% endgeneration -%}")
    assert tokenizer.decode(tokenizer.encode_chat(said("<é>"))) == '"<é>"'


def test_bad_text_and_ids():
    with pytest.raises(ValueError, match=r"text: .*no UTF-8 at 3"):
        tokenizer_with().encode("caf\udce9")
    with pytest.raises(ValueError, match="ids: expected 0 to 287, got 288"):
        tokenizer_with().decode([288])
