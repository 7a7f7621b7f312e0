"""Tokenizers built from a file's vocabulary."""

import io
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from whole_models import byte_level_vocabulary

import gatefuse
from gatefuse._vocabulary import build_tokenizer

TEXTS = st.text(st.sampled_from("the quick weights 0123,'\n\té😀字"), max_size=40)


def byte_level(**keys):
    return build_tokenizer(
        byte_level_vocabulary() | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    )


@pytest.fixture(scope="module")
def trained():
    """A SentencePiece model trained on the project's licence, and ours from its vocabulary."""
    stored = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=str(Path(__file__).parents[2] / "LICENSE"),
        model_writer=stored,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=stored.getvalue())
    ids = range(len(model))
    types = [
        2 if model.is_unknown(n) else 3 if model.is_control(n) else 6 if model.is_byte(n) else 1 for n in ids
    ]
    keys = {
        "model": "llama",
        "tokens": [model.id_to_piece(number) for number in ids],
        "scores": [model.get_score(number) for number in ids],
        "token_type": types,
        "bos_token_id": model.bos_id(),
    }
    return model, build_tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


@given(TEXTS)
def test_sentencepiece_gives_its_own_ids(trained, text):
    model, tokenizer = trained
    ids = tokenizer.encode(text).ids
    assert ids == model.encode(text, add_bos=True)
    assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", ["I", "'", "M", " 12345", "(", "camelCase", ")", "\n"]),
        ("default", ["I", "'", "M", " ", "123", "45", "(", "camelCase", ")", "\n"]),
        ("refact", ["I", "'", "M", " ", *"12345", "(", "camelCase", ")", "\n"]),
        ("qwen2", ["I", "'M", " ", *"12345", "(camelCase", ")\n"]),
        ("llama-bpe", ["I", "'M", " ", "123", "45", "(camelCase", ")\n"]),
        ("tekken", ["I", "'M", " ", *"12345", "(camel", "Case", ")\n"]),
    ],
)
def test_each_family_splits_in_its_own_way(name, words):
    text = "".join(words)
    assert [
        text[slice(*span)] for _, span in byte_level(pre=name).pre_tokenizer.pre_tokenize_str(text)
    ] == words


@given(TEXTS)
def test_byte_level_text_comes_back(text):
    tokenizer = byte_level()
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


def test_special_tokens():
    assert byte_level().encode("hello<think> hello").tokens == ["hello", "<think>", "Ġhello"]
    tokenizer = byte_level(add_bos_token=True, add_eos_token=True)
    encoded = tokenizer.encode("<think>")
    assert encoded.tokens == ["<|start|>", "<think>", "<|stop|>"]
    assert tokenizer.decode(encoded.ids, skip_special_tokens=True) == "<think>"


def test_a_vocabulary_that_cannot_serve():
    with pytest.raises(gatefuse.UnsupportedError, match=r"pre: .*got 'new'"):
        byte_level(pre="new")
    with pytest.raises(ValueError, match="token_type: expected 288 entries, got 1"):
        byte_level(token_type=[1])
