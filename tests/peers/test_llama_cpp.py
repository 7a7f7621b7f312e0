"""gatefuse beside llama.cpp, on small seeded models and on real ones. `.ci/run peers` sets the variables."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from native_models import RECIPES
from whole_models import write_whole_model

from gatefuse.llm import Tokenizer

ROOT = Path(__file__).parents[2]
LLAMA, MODELS = Path(os.environ["GATEFUSE_LLAMA"]) / "bin", Path(os.environ["GATEFUSE_MODELS"])
TEXT = "/usr/share/common-licenses/GPL-3"
REAL = pytest.mark.parametrize(
    "model", [MODELS / "smollm2.gguf", MODELS / "granite.gguf"], ids=["smollm2", "granite"]
)


def json_from(*command):
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("name", RECIPES)
def test_logits_match(name, tmp_path):
    path = tmp_path / "model.gguf"
    # llama.cpp reads merged banks and joined matrices in few architectures.
    recipe = replace(RECIPES[name], merged=False, joined={})
    write_whole_model(path, recipe, lambda keys, tensors: keys.update({"tokenizer.ggml.model": "none"}))
    tests = [
        "--steps",
        "6",
        "--sequences",
        "1,3",
        "--depth",
        "9,20",
        "--prefill",
        "7,33,40",
        "--seconds",
        "0",
    ]
    options = ["--device", "cpu", "--precision", "exact", "--tolerance", "10", "--json", *tests]
    results = json_from(os.environ["GATEFUSE_VERSUS_LLAMA"], path, *options)
    # llama.cpp rounds activations to 8 bits, so the bound is that of our fast precision against transformers.
    assert np.median([result["difference"] for result in results]) < 6e-2


@REAL
def test_token_ids_are_equal(model, tmp_path):
    text = (
        ROOT / "README.md"
    ).read_text() + "Zürich 한국어 😀 <|im_end|><|end_of_text|><fim_prefix> <|tool_call|> I'M"
    (tmp_path / "text").write_text(text)
    for flags, control in (([], True), (["--no-parse-special"], False)):
        options = [
            "--model",
            model,
            "--file",
            tmp_path / "text",
            "--ids",
            "--no-escape",
            "--log-disable",
            *flags,
        ]
        assert Tokenizer.from_gguf(model).encode(text, control=control) == json_from(
            LLAMA / "llama-tokenize", *options
        )


@REAL
def test_fast_is_as_near_to_exact_as_llama_cpp_is(model):
    program = [sys.executable, ROOT / "bench/accuracy.py", "--llama-perplexity", LLAMA / "llama-perplexity"]
    fast, peer, _ = json_from(*program, model, TEXT, "--window", "256", "--windows", "2", "--json")
    assert 0 < fast["divergence"] < peer["divergence"] + 3 * (fast["standard_error"] + peer["standard_error"])
    assert 0 < peer["divergence"] < 0.05  # so both compute the same model


def test_a_q8_0_cache_stays_near_an_f16_one():
    program = [sys.executable, ROOT / "bench/accuracy.py", MODELS / "smollm2.gguf", TEXT]
    cache, *_ = json_from(*program, "--kv-type", "q8_0", "--window", "256", "--windows", "2", "--json")
    assert 0 < cache["divergence"] < 0.002  # half of what 8-bit activations cost this model
