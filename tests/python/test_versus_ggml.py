"""The comparison in bench/: its ggml graph must compute each architecture's block."""

import pytest
from model_files import RECIPES, write_model


@pytest.mark.parametrize("name", RECIPES)
def test_both_sides_agree_with_the_reference(comparison, tmp_path, name):
    path = write_model(tmp_path / "model.gguf", RECIPES[name])
    options = ("--device", "cpu", "--threads", 1, "--precision", "exact", "--seconds", 0)
    results = comparison.json(path, *options, "--tokens", "1,20")
    assert [result["tokens"] for result in results] == [1, 20]
    for result in results:
        assert 0 < result["error"] < result["ggml_error"] < 5e-2
        assert result["speedup"] == pytest.approx(result["ggml_us_per_block"] / result["us_per_block"])
