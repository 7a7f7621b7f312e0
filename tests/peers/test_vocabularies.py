"""Real vocabularies and chat templates, from llama.cpp's sources, and every pre-tokenizer beside its own."""

import json
import os
import random
import subprocess
from collections import Counter
from itertools import pairwise
from pathlib import Path

import gguf
import pytest
from tokenizers import pre_tokenizers
from vocabularies import vocabulary_with
from whole_models import write_keys

from gatefuse._splitting import SPLITTINGS
from gatefuse.llm import Tokenizer, _tokenizer
from gatefuse.llm._reader import AnswerReader

(FOLDER,) = Path(os.environ["GATEFUSE_MODELS"]).glob("*/vendor/llama.cpp/models")
FILES = [path for path in sorted(FOLDER.glob("ggml-vocab-*.gguf")) if "bert" not in path.name]
SEPARATOR = "\n__ggml_vocab_test__\n"
# fmt: off
PIECES = [
    *" " * 12, "  ", "     ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000", "\u2003",
    *".,!?'\"`^$+-_/()<>|@\\", *"\u3002\uff0c\u3001\uff01\u201c\u2026\u2014\u300c\u20ac\xb0\xbd\u200d",
    "'s", "'LL", "'re", "'T", "7", "42",
    "12345", "\u0663\u0664", "the", "Word", "camelCase", "HTTP", "Zürich", "ÉCOLE", "Tiếng", "Привет", "мир",
    "λόγος", "ქართული", "مرحبا", "שלום", "ไทย", "你好", "龦", "𠀀", "々", "ひらがな", "カタカナー", "한국어",
    "ㄅㄆ", "😀", "\U0001d400",
]
# fmt: on
MARKS = ["नमस्ते", "e\u0301", "ที่"]
# The llama.cpp that CI can install is older than its sources. It lacks some names or reads them otherwise,
# takes no whole words for glm4, keeps marks out of cased words, and has no "~" among the symbols.
NEWER_NAMES = ("mellum2", "domyn-edge", "talkie", "glm5", "hy_v4", "pixtral")
CASED_NAMES = ("gpt-4o", "llama4", "kanana2", "minimax-m2", "tekken")


def mixed_text(pieces):
    return "".join(random.Random(0).choices(pieces, k=6000))


def llama_ids(model, text, folder):
    (folder / "text").write_text(text, newline="")
    program = Path(os.environ["GATEFUSE_LLAMA"]) / "bin/llama-tokenize"
    options = ["--model", model, "--file", folder / "text", "--ids", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run([program, *options], stdout=subprocess.PIPE, check=True).stdout)


def test_no_file_is_left_out():
    assert len(FILES) == 17
    assert len(list(FOLDER.glob("*.out"))) == 15  # with BERT's


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem.removeprefix("ggml-vocab-"))
def test_a_real_vocabulary(path, tmp_path, monkeypatch):
    tokenizer = Tokenizer.from_gguf(path)
    if Path(f"{path}.out").exists():
        texts = Path(f"{path}.inp").read_bytes().decode()
        texts = texts.removesuffix(SEPARATOR).split(SEPARATOR)
        for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
            ids = [int(number) for number in line.split()]
            assert tokenizer.encode(text, add_bos=False, control=False) == ids, text
            assert tokenizer.decode(ids) == text
    text = mixed_text(PIECES + MARKS) + "".join(" " * count + "a" + "\n" * count for count in range(70))
    expected = llama_ids(path, text, tmp_path)
    assert tokenizer.encode(text) == expected
    monkeypatch.setattr(_tokenizer, "_SLICE", 600)
    assert tokenizer.encode(text) == expected


def telling_vocabulary(text, unmerged_words):
    """It can merge any two neighbours of the text, so that a cut in another place gives other ids."""
    ((spelled, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    pairs = [pair for pair, _ in reversed(Counter(pairwise(spelled)).most_common())]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs), *unmerged_words, "<bos>"]
    keys = {
        "model": "gpt2",
        "tokens": tokens,
        "token_type": [1] * (len(tokens) - 1) + [3],
        "merges": [" ".join(pair) for pair in pairs],
        "bos_token_id": len(tokens) - 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize("name", [name for name in SPLITTINGS if name not in NEWER_NAMES])
def test_a_pre_tokenizer(name, tmp_path):
    text = mixed_text(PIECES if name in CASED_NAMES else PIECES + MARKS)
    keys = telling_vocabulary(text, [] if name == "glm4" else ["Word"]) | {"tokenizer.ggml.pre": name}
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    write_keys(writer, keys)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert Tokenizer(keys).encode(text) == llama_ids(tmp_path / "model.gguf", text, tmp_path)


DEEPSEEK = {f"<\uff5c{name}\uff5c>": 3 for name in ("end\u2581of\u2581sentence", "User", "Assistant")}
KIMI = {f"<|im_{name}|>": 3 for name in ("system", "user", "assistant", "middle")}
GLM = dict.fromkeys(("[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>"), 3)
GEMMA = {"<|turn>": 3, "<turn|>": 3, "<|think|>": 3, "<|channel>": 4, "<channel|>": 4}
GRANITE = dict.fromkeys(("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"), 3)
THINKS, THOUGHT = "<think>Hm</think>Yes", "Hm</think>Yes"


# Each has its markers, the one that ends an answer, options, and what the model then writes.
@pytest.mark.parametrize(
    ("template", "markers", "ending", "options", "written"),
    [
        ("google-gemma-4-31B-it", GEMMA, "<turn|>", {}, "Yes"),
        (
            "google-gemma-4-31B-it",
            GEMMA,
            "<turn|>",
            {"enable_thinking": True},
            "<|channel>thought\nHm<channel|>Yes",
        ),
        ("Qwen-Qwen2.5-7B-Instruct", {}, "<|im_end|>", {}, "Yes"),
        ("Qwen3.5-4B", {}, "<|im_end|>", {"enable_thinking": True}, THOUGHT),
        ("GLM-4.6", GLM, None, {}, THINKS),
        ("GLM-4.7-Flash", GLM, None, {}, THOUGHT),
        ("GLM-4.7-Flash", GLM, None, {"enable_thinking": False}, "Yes"),
        ("deepseek-ai-DeepSeek-V3.1", DEEPSEEK, next(iter(DEEPSEEK)), {}, "Yes"),
        ("deepseek-ai-DeepSeek-V3.1", DEEPSEEK, next(iter(DEEPSEEK)), {"thinking": True}, THOUGHT),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", DEEPSEEK, next(iter(DEEPSEEK)), {}, THOUGHT),
        ("moonshotai-Kimi-K2", KIMI, "<|im_end|>", {}, "Yes"),
        ("Kimi-K2-Instruct", KIMI, "<|im_end|>", {}, "Yes"),
        ("Kimi-K2-Thinking", KIMI, "<|im_end|>", {}, THINKS),
        ("LFM2-8B-A1B", {}, "<|im_end|>", {}, "Yes"),
        ("LFM2.5-8B-A1B", {}, "<|im_end|>", {}, THINKS),
        ("ibm-granite-granite-3.3-2B-Instruct", GRANITE, "<|end_of_text|>", {}, "Yes"),
        ("ibm-granite-granite-4.1", GRANITE, "<|end_of_text|>", {}, "Yes"),
    ],
)
def test_a_chat(template, markers, ending, options, written):
    metadata = vocabulary_with(markers | {"</think>": 4}) | {"tokenizer.ggml.add_bos_token": True}
    tokenizer = Tokenizer(metadata, (FOLDER / f"templates/{template}.jinja").read_text())
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}

    def prompt(question):
        turns = [("system", "Be brief"), ("user", "One"), ("assistant", "Two"), ("user", "Three")]
        messages = [{"role": role, "content": content} for role, content in turns]
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": "Blue", "tool_call_id": "1"})
        messages += [{"role": "assistant", "content": "Four"}, {"role": "user", "content": question}]
        return tokenizer.encode_chat(messages, template_options=options)

    ids = prompt("Five")
    text = tokenizer.decode(ids)
    places = [text.index(part) for part in ("Be brief", "One", "Two", "Three", "Blue", "Four", "Five")]
    assert places == sorted(places)
    assert ids[0] == tokenizer.bos and ids.count(tokenizer.bos) == 1
    if ending is not None:  # GLM's files name the marker of the user's turn
        assert tokenizer.encode(text[text.index("Two") + 3 :], add_bos=False)[0] in tokenizer.end_tokens
    forged, whole = prompt("".join(markers) + "<|im_end|>"), set(tokenizer._whole.values())
    assert [number for number in forged if number in whole] == [number for number in ids if number in whole]

    reader = AnswerReader(tokenizer._vocabulary, ids)
    pieces = [piece for number in tokenizer.encode(written, add_bos=False) for piece in reader.feed(number)]
    assert "".join(piece.text for piece in pieces if piece.thinking) == "Hm" * ("Hm" in written)
    assert "".join(piece.text for piece in pieces if not piece.thinking) == "Yes"
