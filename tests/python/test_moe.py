"""`gatefuse moe` against the NumPy computation."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from model_files import HIDDEN, RECIPES, write_model
from numpy_moe import TOLERANCES, Layer, Model, command_errors, row_errors


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", RECIPES)
def test_architecture(gatefuse, device, tmp_path, name, precision):
    model = Model(write_model(tmp_path / "model.gguf", RECIPES[name]))
    errors = command_errors(gatefuse.path, model, 1, 19, ["--device", device, "--precision", precision])
    assert len(errors) == 19
    assert errors.max() <= TOLERANCES[precision]


@pytest.mark.skipif("GATEFUSE_TEST_MODEL" not in os.environ, reason="GATEFUSE_TEST_MODEL names no GGUF file")
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("tokens", [1, 64])
def test_real_file(gatefuse, device, tokens, precision):
    model = Model(Path(os.environ["GATEFUSE_TEST_MODEL"]))
    options = ["--device", device, "--precision", precision]
    for layer in model.moe_layers()[0], model.moe_layers()[-1]:
        assert command_errors(gatefuse.path, model, layer, tokens, options).max() <= TOLERANCES[precision]


def test_built_in_layer(gatefuse, tmp_path):
    report = gatefuse.output("moe", "--tokens", 2, "--output", tmp_path / "y.npy")
    assert "8 of 128 a token, hidden 2048, ffn 768" in report
    assert {"load", "error", "time", "limit"} <= {line.split(" ")[0] for line in report.splitlines()}
    out = np.load(tmp_path / "y.npy")
    assert (out.shape, out.dtype) == ((2, 2048), np.float32)
    assert 0.01 < out.std() < 1


def test_report_agrees_with_numpy(gatefuse, tmp_path):
    path = write_model(tmp_path / "model.gguf", RECIPES["deepseek-v3"])
    layer = Layer(Model(path), 1)
    x = layer.clear_input(9)
    np.save(tmp_path / "x.npy", x)
    report = gatefuse.output("moe", path, "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy")
    assert f"1 of {path}" in report  # the first layer is dense
    loads = np.bincount(layer.route(x)[0].ravel())
    assert f"{np.count_nonzero(loads)} of 8 experts in use" in report
    assert f"the busiest, {loads.argmax()}, has {loads.max()} tokens" in report
    errors = row_errors(np.load(tmp_path / "y.npy"), layer(x))
    assert float(re.search(r"(\S+) mean", report)[1]) == pytest.approx(errors.mean(), rel=0.02, abs=1e-6)


def test_threads_do_not_change_the_bits(layer_output, model):
    one, three = (layer_output(model, "--device", "cpu", "--threads", count) for count in (1, 3))
    np.testing.assert_array_equal(one, three)


def test_batch_invariant(layer_output, model, device):
    few, many = (layer_output(model, "--device", device, "--batch-invariant", "--tokens", n) for n in (1, 70))
    np.testing.assert_array_equal(few, many[:1])


def test_a_spoiled_row_leaves_the_others(layer_output, model, device, tmp_path):
    layer = Layer(Model(model), 0)
    x = layer.clear_input(4)
    expected = layer(x[:1])
    x[1, 5], x[2, 7], x[3] = np.nan, np.inf, 0
    np.save(tmp_path / "x.npy", x)
    out = layer_output(model, "--device", device, "--input", tmp_path / "x.npy")
    assert row_errors(out[:1], expected).max() <= TOLERANCES["fast"]
    np.testing.assert_array_equal(out[3], np.zeros(HIDDEN))


@pytest.mark.parametrize("layer", [0, 2, 3], ids=["dense", "predicts further tokens", "absent"])
def test_layer_without_experts(gatefuse, tmp_path, layer):
    path = write_model(tmp_path / "model.gguf", RECIPES["glm4moe"])
    assert f"MoE layers, 1, got {layer}" in gatefuse.error("moe", path, "--layer", layer)
