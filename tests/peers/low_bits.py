"""Real Granite in codebook formats, against the F16 file that it came from. `.ci/run lowbits` runs this."""

import sys

import pytest
from test_llama_cpp import LLAMA, MODELS, ROOT, TEXT, json_from


@pytest.mark.parametrize("kind", ["IQ2_XS", "IQ3_XXS"])
def test_no_further_from_the_original_than_llama_cpp(kind):
    program = [sys.executable, ROOT / "bench/accuracy.py", "--llama-perplexity", LLAMA / "llama-perplexity"]
    options = ["--original", MODELS / "granite-f16.gguf", "--windows", "2", "--json"]
    exact, fast, peer = json_from(*program, MODELS / f"granite-{kind}.gguf", TEXT, *options)
    print(kind, exact, fast, peer)
    # All three see the same tokens, so their errors are far from independent, and one is noise enough.
    for ours in exact, fast:
        assert 0 < ours["divergence"] < peer["divergence"] + peer["standard_error"]
