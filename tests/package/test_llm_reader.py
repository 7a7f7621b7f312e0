"""Generated ids as text, with the thinking told apart."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import sentencepiece_vocabulary, vocabulary_with

from gatefuse._console import Console
from gatefuse.llm import Tokenizer
from gatefuse.llm._reader import AnswerReader, Reader

THINK = {"</think>": 4}
MISTRAL = {"[THINK]": 3, "[/THINK]": 3}
GEMMA = {"<|channel>": 4, "<channel|>": 4}
CHANNELS = {"<|channel|>": 3, "<|message|>": 3, "<|end|>": 3, "<|return|>": 3, "<|call|>": 3}


def streamed(tokenizer, ids, prompt=()):
    reader = Reader(tokenizer._vocabulary, prompt)
    return ["".join(piece.text for piece in pieces) for pieces in (*map(reader.feed, ids), reader.finish())]


def test_an_emoji_across_tokens_is_streamed_whole():
    tokenizer = Tokenizer(vocabulary_with({"Zürich": 4}))
    assert streamed(tokenizer, tokenizer.encode("😀<|start|>Zürich")) == ["", "", "", "😀", "", "Zürich", ""]


def test_broken_bytes_cost_no_valid_text():
    tokenizer = Tokenizer(sentencepiece_vocabulary())
    ids = [3 + 0xC3, 3 + 0xA9, 3 + 0xF0, 260, 3 + 0xE2]
    assert streamed(tokenizer, ids) == ["", "é", "", "\ufffdb", "", "\ufffd"]
    assert tokenizer.decode(ids) == "é\ufffdb\ufffd"


def test_sentencepiece_drops_only_the_space_that_starts_a_text():
    tokenizer = Tokenizer(sentencepiece_vocabulary())
    assert "".join(streamed(tokenizer, [261, 261], prompt=[1])) == "b b"
    assert "".join(streamed(tokenizer, [261, 261], prompt=[1, 261])) == " b b"


@given(st.lists(st.integers(0, 261)))
def test_a_stream_equals_the_whole(ids):
    tokenizer = Tokenizer(sentencepiece_vocabulary())
    ids = [260, *ids]
    assert "".join(streamed(tokenizer, ids)) == tokenizer.decode(ids, control=False)


def test_rows_beyond_the_vocabulary_have_no_text():
    assert streamed(Tokenizer(sentencepiece_vocabulary()), [262, 260]) == ["", "b", ""]


# Text is fed a byte a token, and a list holds text whose markers are their own tokens.
@pytest.mark.parametrize(
    ("tokens", "prompt", "parts", "thinking", "answer"),
    [
        (THINK, [], [["\n<think>\nA < b</think>\n\nYes"]], "A < b", "Yes"),
        (THINK, [["assistant\n<think>\n"]], [["Hm</think> Yes"]], "Hm", "Yes"),
        (THINK, [["<think>"]], ["Write </think>, ", ["then</think>Yes"]], "Write </think>, then", "Yes"),
        (THINK, ["<think>"], ["Yes"], "", "Yes"),
        (
            THINK,
            [["<think>\n\n</think>\n\n"]],
            ["Write <think> and </think>."],
            "",
            "Write <think> and </think>.",
        ),
        (THINK, [], ["<think>Yes"], "", "<think>Yes"),
        (THINK, [], [["</think>Yes"]], "", "Yes"),
        (
            THINK,
            [],
            [["<think>A <think></think>Use <think> and </think>."]],
            "A <think>",
            "Use <think> and </think>.",
        ),
        (MISTRAL, [], [["Yes[THINK]Hm[/THINK]."]], "Hm", "Yes."),
        (
            {},
            [],
            ["Here are my reasoning steps:\nHm[BEGIN FINAL RESPONSE]\nYes[END FINAL RESPONSE]"],
            "Hm",
            "Yes",
        ),
        (MISTRAL, [], [["[THINK]Hm[/THINK]Yes"]], "Hm", "Yes"),
        ({}, [], [" [THINK]Hm[/THINK] Yes [THINK]"], "Hm", "Yes [THINK]"),
        ({}, ["[THINK]\n"], ["Hm[/THINK]Yes"], "Hm", "Yes"),
        (GEMMA, [], [["<|channel>thought\nthought<channel|>Yes"]], "thought", "Yes"),
        (GEMMA, [["<|channel>thought\n<channel|>"]], ["thought"], "", "thought"),
        (GEMMA, [["<|channel>thought\n"]], [["thoughts<channel|>Yes"]], "thoughts", "Yes"),
        (GEMMA, [["<|channel>"]], [["thought\nHm<channel|>Yes"]], "Hm", "Yes"),
        (GEMMA, [], [["<|channel>thus<channel|>Yes"]], "thus", "Yes"),
        ({}, [], ["[THIN"], "", "[THIN"),
        ({}, [], ["[THINK]cut sh[/TH"], "cut sh[/TH", ""),
        (
            CHANNELS,
            [],
            [
                ["<|channel|>analysis<|message|>Hm"],
                "<|end|>",
                ["<|end|><|start|>assistant<|channel|>final<|message|>Yes"],
            ],
            "Hm<|end|>",
            "Yes",
        ),
    ],
)
def test_thinking_is_told_apart(tokens, prompt, parts, thinking, answer):
    tokenizer = Tokenizer(vocabulary_with(tokens))

    def ids(parts):
        texts = (text for part in parts for text in part)
        return [number for text in texts for number in tokenizer.encode(text)]

    reader = AnswerReader(tokenizer._vocabulary, ids(prompt))
    pieces = [piece for number in ids(parts) for piece in reader.feed(number)]
    pieces += reader.finish()
    assert "".join(piece.text for piece in pieces if piece.thinking) == thinking
    assert "".join(piece.text for piece in pieces if not piece.thinking) == answer


@pytest.mark.parametrize(
    ("is_terminal", "shown"), [(True, "\\x1b]0;a\\x07\tb\n"), (False, "\x1b]0;a\a\tb\n")]
)
def test_an_answer_cannot_drive_the_terminal(capsys, monkeypatch, is_terminal, shown):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    Console().write("\x1b]0;a\a\tb\n", is_thinking=False)
    assert capsys.readouterr().out == shown
