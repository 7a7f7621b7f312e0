"""The comparison in bench/: its ggml graph must compute each architecture's block."""

import json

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


def test_a_format_that_ggml_lacks_is_named_and_the_others_are_compared(comparison):
    newest = ["F8_E4M3", "Q2_0"]  # The llama.cpp of the tests has neither.
    options = ("--device", "cpu", "--shape", "granite-1b-a400m", "--layers", 1, "--tokens", 1, "--seconds", 0)
    result = comparison.run(*options, "--types", ",".join([*newest, "Q4_K"]), "--json")
    compared = [entry["formats"] for entry in json.loads(result.stdout)]
    assert "Q4_K" in compared
    for name in newest:
        assert (name in compared) != (f"ggml does not have the format {name}" in result.stderr)
