"""Whether a model runs is known from its header, before the rest is downloaded."""

import gguf
import numpy as np
import pytest
from native_models import RECIPES
from whole_models import write_whole_model

from gatefuse import UnsupportedError, _native


def start_of(path):
    """The header, with the size of the whole."""
    return path.read_bytes()[: gguf.GGUFReader(path).data_offset], path.stat().st_size


def examine(file, **options):
    return _native.plan(file, "cpu", _native.EngineOptions(threads=1, **options))


def load(path, **options):
    file = _native.File(bytes(path))
    return _native.Engine(file, "cpu", _native.EngineOptions(threads=1, **options), lambda *_: None, [])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("headers") / "model.gguf"
    write_whole_model(path, RECIPES["mixtral"])
    return path


@pytest.mark.parametrize("name", RECIPES)
def test_a_header_tells_what_loading_does(name, tmp_path):
    path = tmp_path / "model.gguf"
    write_whole_model(path, RECIPES[name])
    described = load(path, context=100, sequences=3).describe()
    assert (described["context"], described["trained_context"]) == (100, 128)
    for file in _native.File(bytes(path)), _native.File.from_headers(b"model", [start_of(path)]):
        assert examine(file, context=100, sequences=3) == described


def test_a_header_has_keys_and_names_but_no_data(model):
    whole, header = _native.File(bytes(model)), _native.File.from_headers(b"model", [start_of(model)])
    assert (header.keys(), header.tensor_names()) == (whole.keys(), whole.tensor_names())
    assert header.value(0) == "llama"
    for use in header.tensor, header.release, header.moe_layer:
        with pytest.raises(ValueError, match="only the header"):
            use(0)


def test_too_few_bytes_ask_for_more_but_a_short_file_does_not(model):
    start, size = start_of(model)
    for count in range(0, len(start) - 32, 3):
        with pytest.raises(EOFError):
            _native.File.from_headers(b"model", [(start[:count], size)])
    for part, words in [
        ((start[:100], 100), "ends within its header"),
        ((start, size - 64), "too short"),
        ((start, 5), "expected a size"),
        ((b"<html>", size), "HTML"),
    ]:
        with pytest.raises(ValueError, match=words):
            _native.File.from_headers(b"model", [part])


def test_the_parts_of_a_split_model_are_joined(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", split_max_tensors=1)
    for name in "abc":
        writer.add_tensor(name, np.zeros(64, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    parts = [start_of(path) for path in sorted(tmp_path.iterdir())]
    assert _native.File.from_headers(b"model", parts).tensor_names() == list("abc")
    for wrong in [], parts[:1], parts[:2], parts[::-1]:
        with pytest.raises(ValueError, match="part"):
            _native.File.from_headers(b"model", wrong)


@pytest.mark.parametrize(
    ("edit", "cache_tokens", "error"),
    [
        (lambda keys, tensors: keys.update({"general.architecture": "mamba"}), 0, UnsupportedError),
        (lambda keys, tensors: tensors.pop("blk.1.attn_v.weight"), 0, ValueError),
        (None, 1 << 30, MemoryError),
    ],
)
def test_a_header_is_refused_as_its_file_is(edit, cache_tokens, error, tmp_path):
    path = tmp_path / "model.gguf"
    write_whole_model(path, RECIPES["mixtral"], edit)
    with pytest.raises(error) as loading:
        load(path, cache_tokens=cache_tokens)
    with pytest.raises(error) as examining:
        examine(_native.File.from_headers(bytes(path), [start_of(path)]), cache_tokens=cache_tokens)
    assert str(examining.value) == str(loading.value)
