"""The command on Vulkan, and without it. The conformance cases are in tests/backends/vulkan."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from numpy_moe import TOLERANCES, Layer, Model, row_errors


@pytest.fixture
def listing(gatefuse):
    text = gatefuse.output("devices")
    if "vulkan:0" not in text:
        assert "GATEFUSE_TEST_VULKAN" not in os.environ, text
        pytest.skip("no Vulkan device")
    return text[text.index("vulkan:0") :]


def test_only_the_shared_helpers_convert_halves():
    """A driver may flush subnormals in these built-ins. tests/backends/vulkan checks the helpers."""
    shaders = (Path(__file__).parents[2] / "src/backends/vulkan/shaders").rglob("*.*")
    uses = {path.name: path.read_text().count("packHalf2x16(") for path in shaders}
    assert {name: count for name, count in uses.items() if count} == {"values.glsl": 5}


def test_devices_says_which_kernels_and_why(listing):
    assert re.search(r"uses (baseline|dot|matrix) \(.*matrix, as .+\)", listing)


def test_a_file_with_subgroups_of_any_size(listing, gatefuse, model, tmp_path, monkeypatch):
    layer = Layer(Model(model), 0)
    x = layer.clear_input(2)
    np.save(tmp_path / "x.npy", x)
    outputs = []
    for lanes in (8, 16):
        monkeypatch.setenv("LP_NATIVE_VECTOR_WIDTH", str(32 * lanes))  # lavapipe's subgroups
        files = ("--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy")
        report = gatefuse.output("moe", model, "--device", "vulkan", *files)
        assert re.search(r"this device reads \S+ GB/s", report)
        outputs.append(np.load(tmp_path / "y.npy"))
    assert row_errors(outputs[0], layer(x)).max() <= TOLERANCES["exact"]
    np.testing.assert_array_equal(*outputs)


def test_views_past_4_gib(listing, gatefuse):
    options = ("--device", "vulkan", "--kernels", "baseline", "--filter=-4GiB/Q4_K")
    assert re.search(r"[1-9]\d* passed, 0 failed", gatefuse.output("check", *options))


def test_without_a_driver(listing, gatefuse, model, tmp_path, monkeypatch):
    for variable in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(variable, str(tmp_path / "absent.json"))
    assert "no Vulkan driver" in gatefuse.error("moe", model, "--device", "vulkan")
    assert re.search(r"^vulkan +not available: no Vulkan driver", gatefuse.output("devices"), re.M)
    assert "error " in gatefuse.output("moe", model)
