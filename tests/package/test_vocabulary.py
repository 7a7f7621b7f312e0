"""Tokenizers built from a file's vocabulary."""

import io
import time
import unicodedata
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import sentencepiece_vocabulary, vocabulary_with
from whole_models import byte_level_vocabulary

import gatefuse
from gatefuse._bpe import whole_tokenizer
from gatefuse._splitting import SPLITTINGS
from gatefuse._vocabulary import Vocabulary
from gatefuse.llm import Tokenizer, _tokenizer

TEXTS = st.text(st.sampled_from("the quick weights 0123,'\n\té😀字"), max_size=40)


def build_tokenizer(metadata):
    return whole_tokenizer(metadata, Vocabulary(metadata))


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
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return model, build_tokenizer(metadata), Tokenizer(metadata)


@given(TEXTS)
def test_sentencepiece_gives_its_own_ids(trained, text):
    model, whole, own = trained
    ids = model.encode(text, add_bos=True)
    assert whole.encode(text).ids == own.encode(text) == ids
    assert whole.decode(ids) == own.decode(ids, control=False) == text


def test_a_long_text_gets_the_same_ids_in_slices(trained, monkeypatch):
    text = (Path(__file__).parents[2] / "LICENSE").read_text() + "hello hello\nhello 12 hello " * 20
    tokenizers = trained[2], Tokenizer(byte_level_vocabulary())
    whole = [tokenizer.encode(text) for tokenizer in tokenizers]
    monkeypatch.setattr(_tokenizer, "_SLICE", 80)
    assert len(list(_tokenizer._slices(text))) > 20
    assert [tokenizer.encode(text) for tokenizer in tokenizers] == whole


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", ["I", "'", "M", " 12345", "(", "camelCase", ")", "\n"]),
        ("default", ["I", "'", "M", " ", "123", "45", "(", "camelCase", ")", "\n"]),
        ("refact", ["I", "'", "M", " ", *"12345", "(", "camelCase", ")", "\n"]),
        ("qwen2", ["I", "'M", " ", *"12345", "(camelCase", ")\n"]),
        ("llama-bpe", ["I", "'M", " ", "123", "45", "(camelCase", ")\n"]),
        ("dbrx", ["I", "'M", " ", "123", "45", "(camelCase", ")\n"]),
        ("glm4", ["I", "'M", " ", "123", "45", "(camelCase", ")\n"]),
        ("smaug-bpe", ["I", "'M", " ", "123", "45", "(camelCase", ")\n"]),
        ("deepseek-v3", ["I", "'M", " ", "123", "45", "(camelCase", ")\n"]),
        ("kimi-k2", ["I'M", " ", "123", "45", "(camelCase", ")\n"]),
        ("tekken", ["I", "'M", " ", *"12345", "(camel", "Case", ")\n"]),
        ("pixtral", ["I", "'M", " ", *"12345", "(camel", "Case", ")\n"]),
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


@pytest.mark.parametrize(("name", "has_bos"), [("dbrx", False), ("smaug-bpe", False), ("pixtral", True)])
def test_a_family_decides_on_the_bos_where_the_file_does_not(name, has_bos):
    assert byte_level(pre=name).encode("hello").tokens == ["<|start|>"] * has_bos + ["hello"]


def test_gemma_4_merges_by_its_list_and_always_has_a_bos():
    metadata = sentencepiece_vocabulary()
    keys = {"model": "gemma4", "merges": ["\u2581 b"], "bos_token_id": 1, "add_bos_token": False}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    whole, own, ids = build_tokenizer(metadata), Tokenizer(metadata), [1, 260, 261, 3 + 0xC3, 3 + 0xA9]
    assert whole.encode("b bé").ids == own.encode("b bé") == ids
    assert whole.decode(ids) == own.decode(ids, control=False) == "b bé"


@pytest.mark.parametrize("name", {splitting: name for name, splitting in SPLITTINGS.items()}.values())
def test_long_runs_take_linear_time(name):
    split = byte_level(pre=name).pre_tokenizer.pre_tokenize_str
    runs = [sign * 20000 for sign in (" ", "\u3000", "\n", "A", "É", "-")]
    start = time.process_time()
    for run in runs:
        assert split(f"a{run}a1")
    assert time.process_time() - start < 1  # one quadratic run takes several seconds


def test_a_user_defined_token_is_not_read_as_bytes():
    metadata = vocabulary_with({"Zürich": 4, "<|né|>": 3})
    tokenizer = build_tokenizer(metadata)
    ids = tokenizer.encode("Zürich <|né|>é").ids
    assert ids[0] == metadata["tokenizer.ggml.tokens"].index("Zürich")
    assert tokenizer.decode(ids, False) == Tokenizer(metadata).decode(ids) == "Zürich <|né|>é"


def test_text_is_normalized_where_the_file_asks():
    composed, decomposed = (unicodedata.normalize(form, "한국어 Tiếng Việt") for form in ("NFC", "NFD"))
    metadata = byte_level_vocabulary()
    assert len(Tokenizer(metadata).encode(decomposed)) > len(ids := Tokenizer(metadata).encode(composed))
    metadata["tokenizer.ggml.normalizer.nfc"] = True
    assert Tokenizer(metadata).encode(decomposed) == build_tokenizer(metadata).encode(decomposed).ids == ids


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        ({"</s>": 3}, {"</s>"}),
        ({"<end_of_turn>": 1, "<|eot_id|>": 4}, {"<end_of_turn>", "<|eot_id|>"}),
        ({"<|file_sep|>": 4, "<|fim_prefix|>": 4}, {"<|file_sep|>"}),
        ({"<|end|>": 3}, {"<|end|>"}),
        ({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}, {"<|return|>", "<|call|>"}),
        ({"</s>": 1, "<|tool_response>": 4}, {"<|tool_response>"}),
    ],
)
def test_the_tokens_that_end_an_answer_whatever_their_type(tokens, ends):
    tokenizer = Tokenizer(vocabulary_with(tokens))
    assert {tokenizer.decode([number]) for number in tokenizer.end_tokens} == {
        "<|stop|>",
        "<|im_end|>",
        *ends,
    }
    for token in ends:
        assert len(ids := tokenizer.encode(token)) == 1
        assert tokenizer.decode(ids, control=False) == ""
        assert len(tokenizer.encode(token, control=False)) > 1


def test_a_vocabulary_that_cannot_serve():
    with pytest.raises(gatefuse.UnsupportedError, match=r"pre: .*got 'new'"):
        byte_level(pre="new")
    with pytest.raises(gatefuse.UnsupportedError, match=r"prepend_scheme: .*got 'first'"):
        byte_level(**{"metaspace.prepend_scheme": "first"})
    with pytest.raises(ValueError, match="token_type: expected 288 entries, got 1"):
        byte_level(token_type=[1])
