"""open_gguf and MoE, against PyPI's gguf and a layer in plain NumPy."""

import gc

import gguf
import numpy as np
import pytest
import torch
from calls import assert_close, rms
from model_files import RECIPES, Recipe, write_model
from numpy_moe import Layer, Model

import gatefuse
import gatefuse.torch


def test_metadata_and_tensors_are_those_of_the_file(tmp_path):
    def edit(writer):
        writer.add_array("words", ["a", "é"])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_uint64("large", 2**64 - 1)
        writer.add_int8("negative", -3)
        writer.add_bool("flag", True)

    path = write_model(tmp_path / "é.gguf", edit=edit)
    with gatefuse.open_gguf(path) as file:
        own = {"words": ["a", "é"], "nested": [[1, 2], [3]], "large": 2**64 - 1, "negative": -3, "flag": True}
        assert {key: file.metadata[key] for key in own} == own
        assert file.metadata["flag"] is True
        assert file.metadata["qwen3moe.attention.layer_norm_rms_epsilon"] == pytest.approx(1e-6)
        assert file.moe_layers == [0, 1]
        expected = gguf.GGUFReader(path).tensors
        assert list(file.tensors) == [tensor.name for tensor in expected]
        for tensor in expected:
            weights = file.tensors[tensor.name]
            assert weights.type == tensor.tensor_type.name
            assert not weights.data.flags.writeable
            assert_close(gatefuse.dequantize(weights), gguf.dequantize(tensor.data, tensor.tensor_type), 1e-6)
        assert "absent" not in file.tensors
    with pytest.raises(ValueError, match="closed"):
        _ = file.tensors


def test_tensors_outlive_their_file(tmp_path):
    path = write_model(tmp_path / "model.gguf", split_max_tensors=4)
    file = gatefuse.open_gguf(path)
    part = file.tensors["blk.1.ffn_down_exps.weight"][3]
    expected = gatefuse.dequantize(part)
    file.close()
    del file
    gc.collect()
    for name in tmp_path.iterdir():
        name.unlink()
    np.testing.assert_array_equal(gatefuse.dequantize(part), expected)
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) in maps.read()
    del part
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) not in maps.read()


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_write_through_pytorch_neither_crashes_nor_reaches_the_file(layer_file):
    before = layer_file.read_bytes()
    tensor = torch.from_numpy(gatefuse.open_gguf(layer_file).tensors["blk.0.ffn_up_exps.weight"].data)
    assert not tensor.zero_().any()
    assert layer_file.read_bytes() == before


def test_bad_files(tmp_path, layer_file):
    (tmp_path / "short.gguf").write_bytes(layer_file.read_bytes()[:-100])
    for path, error, message in (
        (tmp_path / "absent.gguf", FileNotFoundError, "absent"),
        (tmp_path, OSError, "a folder"),
        (tmp_path / "short.gguf", ValueError, str(layer_file.stat().st_size)),
        (f"{layer_file}\0", ValueError, "path"),
        (3, ValueError, "path"),
    ):
        with pytest.raises(error, match=message):
            gatefuse.open_gguf(path)
    for layer in (2, -1, 2**40, "0"):
        with pytest.raises(ValueError, match="layer: expected"):
            gatefuse.MoE.from_gguf(layer_file, layer)
    with pytest.raises(gatefuse.UnsupportedError, match=r"ffn_gate_exps.*Q8_K"):
        gatefuse.MoE.from_gguf(write_model(tmp_path / "odd.gguf", Recipe("llama", ("Q8_K", "Q4_K", "Q4_K"))))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_layer_from_a_file(tmp_path, recipe, device):
    path = write_model(tmp_path / "model.gguf", RECIPES[recipe])
    oracle = Layer(Model(path), 1)
    x = oracle.clear_input(5)
    layer = gatefuse.MoE.from_gguf(path, layer=1, device=device, precision="exact")
    assert_close(layer(x), oracle(x.astype(float)))

    normed = rms(x, 1e-6) * oracle.read(f"{RECIPES[recipe].norm}.weight")
    placed = gatefuse.to_device(x, device)
    assert layer.block(placed, **layer.block_options) is placed
    assert_close(placed.numpy() - x, oracle(normed) * RECIPES[recipe].keys.get("residual_scale", 1))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_module_from_a_file(tmp_path, recipe, torch_device):
    path = write_model(tmp_path / "model.gguf", RECIPES[recipe])
    oracle = Layer(Model(path), 1)
    x = oracle.clear_input(6)
    tensor = torch.from_numpy(x).to(torch_device)
    module = gatefuse.torch.PackedMoE.from_gguf(path, 1, torch_device, precision="exact")
    result = module(tensor.view(2, 3, -1)).flatten(0, 1)
    assert_close(result.cpu().numpy(), oracle(x.astype(float)))
    assert torch.equal(gatefuse.MoE.from_gguf(path, 1, torch_device, precision="exact")(tensor), result)


def test_a_layer_from_arrays(tmp_path, device):
    path = write_model(tmp_path / "model.gguf", RECIPES["qwen2moe"])
    tensors = {
        name[10:-7]: value for name, value in gatefuse.open_gguf(path).tensors.items() if name[4] == "0"
    }
    layer = gatefuse.MoE(
        *(tensors[name] for name in ("gate_inp", "gate_exps", "up_exps", "down_exps")),
        routing=gatefuse.Routing(top_k=3, normalize=False),
        shared=tuple(tensors[f"{name}_shexp"] for name in ("gate", "up", "down")),
        shared_router=tensors["gate_inp_shexp"],
        device=device,
    )
    oracle = Layer(Model(path), 0)
    x = oracle.clear_input(4)
    assert_close(layer(x, precision="exact"), oracle(x.astype(float)))
    updated = layer.block(x.copy(), np.ones(256, np.float32), 0.5, 3.0, precision="exact")
    assert_close(updated - x, 3 * oracle(rms(x, 0.5)))
    x.flags.writeable = False
    with pytest.raises(ValueError, match=r"x: .*read-only"):
        layer.block(x, tensors["norm"])
