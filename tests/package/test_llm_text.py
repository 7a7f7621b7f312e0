"""Tokens, chat templates, streamed text and the names of downloads."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from whole_models import byte_level_vocabulary

from gatefuse.llm import Tokenizer
from gatefuse.llm._hub import choose_files, locate
from gatefuse.llm._reply import Splitter

START, STOP, END, THINK = range(262, 266)


def tokenizer_with(template=None, **keys):
    metadata = byte_level_vocabulary() | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Tokenizer(metadata | ({} if template is None else {"tokenizer.chat_template": template}))


def said(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("pre", ["default", "smollm", "qwen2", "qwen35", "llama-bpe", "gpt-4o", "tekken"])
@pytest.mark.parametrize("character", "\n a")
def test_long_runs_come_back(pre, character):
    tokenizer, text = tokenizer_with(pre=pre), character * 50_000 + "."
    assert tokenizer.decode(tokenizer.encode(text, add_bos=False)) == text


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


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no such role') }}", "no such role"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
        ("{{ 1 // 0 }}", "by zero"),
    ],
)
def test_a_template_that_fails_is_named(template, message):
    with pytest.raises(ValueError, match=f"chat_template: .*{message}"):
        tokenizer_with(template).encode_chat(said("hello"))


def test_a_template_has_the_helpers_of_transformers():
    tokenizer = tokenizer_with("{%- generation %}{{ messages[0].content | tojson }}{% endgeneration -%}")
    assert tokenizer.decode(tokenizer.encode_chat(said("<é>"))) == '"<é>"'


def test_bad_text_and_ids():
    with pytest.raises(ValueError, match=r"text: .*no UTF-8 at 3"):
        tokenizer_with().encode("caf\udce9")
    with pytest.raises(ValueError, match="ids: expected 0 to 287, got 288"):
        tokenizer_with().decode([288])


def test_an_emoji_across_tokens_is_streamed_whole():
    tokenizer = tokenizer_with()
    step = tokenizer._decoding(tokenizer.encode("hello"), ())
    assert [step(number) for number in tokenizer.encode("😀<|start|>a")] == ["", "", "", "😀", "", "a"]


def test_the_parts_of_a_gpt_oss_answer_do_not_end_it():
    tokens = byte_level_vocabulary()["tokenizer.ggml.tokens"]
    assert 285 in tokenizer_with(tokens=[*tokens[:-3], "<|end|>", "x1", "x2"]).end_tokens
    assert tokenizer_with(tokens=[*tokens[:-3], "<|end|>", "<|return|>", "<|call|>"]).end_tokens == {
        STOP,
        END,
        286,
        287,
    }


@pytest.mark.parametrize(
    ("prompt_end", "parts", "thinking", "answer"),
    [
        ("", ["\n<think>\nA < b</think>\n\nYes"], "A < b", "Yes"),
        ("assistant\n<think>\n", ["Hm</think> Yes"], "Hm", "Yes"),
        ("<think>\n\n</think>\n\n", ["Write <think> and </think>."], "", "Write <think> and </think>."),
        ("", ["<thin"], "", "<thin"),
        ("", ["<think>cut sh</th"], "cut sh</th", ""),
        (
            "",
            [["<|channel|>"], "analysis<|message|>Hm<|end|>assistant<|channel|>final<|message|>Yes"],
            "Hm",
            "Yes",
        ),
    ],
)
def test_thinking_is_told_apart_a_character_at_a_time(prompt_end, parts, thinking, answer):
    splitter = Splitter(prompt_end)
    pieces = [piece for part in parts for text in part for piece in splitter.feed(text)]
    pieces += splitter.finish()
    assert "".join(piece.text for piece in pieces if piece.thinking) == thinking
    assert "".join(piece.text for piece in pieces if not piece.thinking) == answer


def test_a_quantization_names_its_files():
    parts = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    names = ["README.md", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m-BF16.gguf", "mmproj-F16.gguf", *parts[::-1]]
    assert choose_files(names, None) == ["m-Q4_K_M.gguf"]
    assert choose_files(names, "ud-q4_k_m") == ["m-UD-Q4_K_M.gguf"]
    assert choose_files(names, "q8_0") == choose_files(parts, None) == parts
    with pytest.raises(ValueError, match=r"m-BF16\.gguf.*got F16"):
        choose_files(names, "F16")
    with pytest.raises(ValueError, match="no GGUF file"):
        choose_files(["model.safetensors"], None)
    with pytest.raises(ValueError, match="expected hf:OWNER/REPO"):
        locate("hf:name")
