"""`gatefuse inspect`, and every command on unusual and damaged GGUF files."""

import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest
from model_files import RECIPES, write_model

QWEN = RECIPES["qwen3moe"]
READERS = [("inspect",), ("inspect", "--json"), ("moe",), ("bench", "moe")]


def header(version=3, tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def one_key(value):
    return header(keys=1) + struct.pack("<Q", 1) + b"k" + value


FOREIGN = {
    "empty": (b"", "empty"),
    "LFS pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
    "web page": (b"<!DOCTYPE html>\n<html><body>Not found</body></html>", "HTML"),
    "safetensors": (struct.pack("<Q", 19) + b'{"__metadata__":{}}', "safetensors"),
    "version 1": (header(version=1), "version 2 or 3, got 1"),
    "too many tensors": (header(tensors=2**60), "tensors"),
    "too many keys": (header(keys=2**60), "keys"),
    "long key": (header(keys=1) + struct.pack("<Q", 2**60) + bytes(16), "key"),
    "long array": (one_key(struct.pack("<IIQ", 9, 0, 2**60)), "array"),
    "deep array": (one_key(struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 100_000), "nest"),
}


@pytest.fixture
def refusal(gatefuse):
    """The message of all commands that read a file, which must agree and name it."""

    def run(path):
        (message,) = {gatefuse.error(*command, path.name, cwd=path.parent) for command in READERS}
        assert path.name.split("-")[0] in message
        return message

    return run


@pytest.mark.parametrize("name", FOREIGN)
def test_no_model(refusal, tmp_path, name):
    content, complaint = FOREIGN[name]
    (tmp_path / "model.gguf").write_bytes(content)
    assert complaint in refusal(tmp_path / "model.gguf")


def test_folder_and_missing_file(refusal, tmp_path):
    assert "No such file" in refusal(tmp_path / "model.gguf")
    (tmp_path / "model.gguf").mkdir()
    assert "folder" in refusal(tmp_path / "model.gguf")


def test_unfinished_download(refusal, model, tmp_path):
    whole, path = model.read_bytes(), tmp_path / "model.gguf"
    path.write_bytes(whole[:-1000])
    assert f"expected {len(whole)} bytes, got {len(whole) - 1000}" in refusal(path)
    for size in (3, 20, 100, 700):
        path.write_bytes(whole[:size])
        assert f"got {size}" in refusal(path)


def test_other_byte_order(refusal, tmp_path):
    assert "byte order" in refusal(write_model(tmp_path / "model.gguf", endianess=gguf.GGUFEndian.BIG))


def test_split_model_with_a_part_missing(refusal, tmp_path):
    first = write_model(tmp_path / "model.gguf", split_max_tensors=4)
    (tmp_path / "model-00002-of-00003.gguf").unlink()
    assert "model-00002-of-00003.gguf" in refusal(first)


def as_version_2(path):
    whole = write_model(path).read_bytes()
    path.write_bytes(whole[:4] + struct.pack("<I", 2) + whole[8:])
    return path


LAYOUTS = {
    "version 2": as_version_2,
    "alignment 1": lambda path: write_model(path, edit=lambda writer: writer.add_custom_alignment(1)),
    "alignment 4096": lambda path: write_model(path, edit=lambda writer: writer.add_custom_alignment(4096)),
    "split": lambda path: write_model(path, split_max_tensors=4),
    "split, metadata apart": lambda path: write_model(path, split_max_tensors=4, small_first_shard=True),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_does_not_change_the_result(layer_output, model, tmp_path, name):
    options = ("--layer", 1, "--device", "reference")
    path = LAYOUTS[name](tmp_path / "model.gguf")
    np.testing.assert_array_equal(layer_output(path, *options), layer_output(model, *options))


UNUSABLE = {
    "unsupported type": (
        replace(QWEN, types=("Q4_K", "Q8_K", "Q6_K")),
        (),
        ["blk.0.ffn_up_exps.weight", "Q8_K"],
    ),
    "unknown architecture": (replace(QWEN, architecture="novel"), (), ["'novel'", "qwen3moe"]),
    "missing tensor": (QWEN, ["ffn_up_exps.weight"], ["blk.0.ffn_up_exps.weight"]),
    "missing key": (QWEN, ["expert_used_count"], ["qwen3moe.expert_used_count"]),
    "key of another type": (replace(QWEN, keys={"expert_count": "8"}), (), ["qwen3moe.expert_count"]),
    "too many used": (replace(QWEN, keys={"expert_used_count": 9}), (), ["expert_used_count", "9"]),
    "wrong shape": (replace(QWEN, keys={"expert_count": 9}), (), ["blk.0.ffn_gate_inp.weight", "[8, 256]"]),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_unusable_layer_can_be_inspected(gatefuse, tmp_path, name):
    recipe, omit, words = UNUSABLE[name]
    path = write_model(tmp_path / "model.gguf", recipe, omit=omit)
    texts = (
        gatefuse.error("moe", path),
        gatefuse.output("inspect", path),
        gatefuse.json("inspect", path)["moe_problem"],
    )
    assert all(word in text for word in words for text in texts)


def test_dense_model(gatefuse, tmp_path):
    path = write_model(tmp_path / "model.gguf", replace(QWEN, keys={"leading_dense_block_count": 2}))
    assert gatefuse.json("inspect", path)["moe_layers"] == []
    assert "no MoE layer" in gatefuse.error("moe", path)
    assert "no MoE layer" in gatefuse.error("bench", "moe", path)


def test_inspect_agrees_with_gguf(gatefuse, tmp_path):
    def edit(writer):
        writer.add_array("words", ["a", "größe"])
        writer.add_uint64("large", 2**64 - 1)
        writer.add_int8("negative", -5)

    path = write_model(tmp_path / "model.gguf", RECIPES["glm4moe"], edit=edit)
    reader, report = gguf.GGUFReader(path), gatefuse.json("inspect", path)
    assert (report["version"], report["moe_layers"], report["moe_problem"]) == (3, [1], None)
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert report["metadata"] == fields
    assert [[t["name"], t["type"], t["shape"], t["bytes"], t["offset"]] for t in report["tensors"]] == [
        [t.name, t.tensor_type.name, t.shape[::-1].tolist(), t.n_bytes, t.data_offset] for t in reader.tensors
    ]
    text = gatefuse.output("inspect", path)
    assert all(name in text for name in [*fields, *(tensor.name for tensor in reader.tensors)])


def test_awkward_text_and_numbers(gatefuse, tmp_path):
    controls = "a\x1b[2J\r\n\x00\x7f\x9b\u202ez"

    def edit(writer):
        writer.add_string(controls, controls)
        writer.add_string("invalid", b"a\xff\xc3z")
        writer.add_array("numbers", [float("nan"), float("inf"), 1.5])
        writer.add_tensor(controls, np.zeros(4, np.float32))

    path = write_model(tmp_path / "new\nline.gguf", edit=edit)
    for command in READERS[:3]:
        assert gatefuse.output(*command, path).replace("\n", "").isprintable()
    assert gatefuse.output("inspect", path).count(r"a\x1b[2J\r\n\x00\x7f") == 3
    report = gatefuse.json("inspect", path)
    assert report["metadata"][controls] == report["tensors"][0]["name"] == controls
    assert report["metadata"]["invalid"] == "a\ufffd\ufffdz"
    assert report["metadata"]["numbers"] == [None, None, 1.5]


def test_unknown_type_number(gatefuse, model, tmp_path):
    whole, name = bytearray(model.read_bytes()), b"blk.1.ffn_up_exps.weight"
    struct.pack_into("<I", whole, whole.index(name) + len(name) + 4 + 3 * 8, 999)
    path = tmp_path / "model.gguf"
    path.write_bytes(whole)
    (odd,) = [tensor for tensor in gatefuse.json("inspect", path)["tensors"] if not tensor["supported"]]
    assert (odd["name"], odd["type"], odd["bytes"]) == (name.decode(), "type 999", None)
    assert "type 999" in gatefuse.error("moe", path, "--layer", 1)
    assert "error " in gatefuse.output("moe", path, "--layer", 0, "--device", "reference")


@pytest.mark.parametrize("command", [("moe",), ("bench", "moe", "--tokens", 8, "--seconds", 0)])
def test_spoiled_weights_fail_the_run(gatefuse, tmp_path, command):
    path = write_model(tmp_path / "model.gguf", RECIPES["olmoe"])
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if "down" in tensor.name:
            tensor.data[:, 0, 0] = np.nan
    result = gatefuse.run(*command, path)
    assert result.returncode == 1
    assert "finite" in result.stderr
