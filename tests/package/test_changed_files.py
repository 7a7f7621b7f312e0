"""A file that is overwritten or cut short while it is in use gives an error, and the process lives."""

import os

import numpy as np
import pytest
from native_models import RECIPES
from whole_models import HIDDEN, with_vocabulary, write_whole_model

import gatefuse
from gatefuse.llm import Model


@pytest.fixture
def uses(tmp_path):
    path = tmp_path / "model.gguf"
    write_whole_model(path, RECIPES["mixtral"], with_vocabulary)
    os.utime(path, (1, 1))
    model, file, layer = Model(path, device="cpu"), gatefuse.open_gguf(path), gatefuse.MoE.from_gguf(path, 1)
    weights, x = file.tensors["output.weight"], np.ones((2, HIDDEN), np.float32)
    return path, [
        lambda: model.logits([1, 2, 3]),
        lambda: layer(x),
        lambda: gatefuse.linear(x, weights),
        lambda: gatefuse.to_device(weights.data, "cpu"),
        lambda: file.tensors["token_embd.weight"].data,
        lambda: file.metadata["tokenizer.ggml.tokens"],
    ]


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.write_bytes(path.read_bytes()[::-1]),
        lambda path: os.truncate(path, 20000),
        lambda path: os.truncate(path, 0),
    ],
)
def test_every_use_of_a_changed_file_is_an_error(uses, change):
    path, calls = uses
    change(path)
    for call in calls:
        with pytest.raises(OSError, match=r"model\.gguf: the file was overwritten or cut short"):
            call()


def test_a_file_replaced_by_a_rename_keeps_working(uses):
    path, calls = uses
    before = [np.array(call()) for call in calls]
    path.with_name("new").write_bytes(b"other")
    path.with_name("new").replace(path)
    for call, expected in zip(calls, before, strict=True):
        assert np.array_equal(call(), expected)
