"""`gatefuse bench model` and `bench engine`, and what `inspect` says of whole models."""

import signal
import subprocess
import time
from pathlib import Path

import gguf
import numpy as np
import pytest

ONE_STEP = ("--steps", 1, "--sequences", 1, "--depth", 0, "--prefill", 0, "--seconds", 0)
TINY = Path(__file__).parents[1] / "data" / "released_states"


def test_a_generated_model_is_saved_whole_and_runs(gatefuse, device, tmp_path):
    path = tmp_path / "generated.gguf"
    tests = ("--steps", 2, "--sequences", 2, "--depth", 0, "--prefill", 3, "--seconds", 0)
    results = gatefuse.json("bench", "model", "--layers", 1, "--save", path, "--device", device, *tests)
    assert [(result["test"], result["passed"]) for result in results] == [
        ("prefill 3", True),
        ("decode, 2 sequences", True),
    ]
    lines = [line for line in gatefuse.output("inspect", path).splitlines() if line.startswith("whole model")]
    assert any("runs on cpu: " in line for line in lines)
    described = gatefuse.json("inspect", path)
    path.unlink()
    assert described["model_problem"] is None
    assert {"cpu": True}.items() <= {one["name"]: one["runs"] for one in described["devices"]}.items()
    assert described["metadata"][gguf.Keys.Tokenizer.LIST][33:36] == ["!", '"', "#"]


@pytest.mark.parametrize(
    ("shape", "layers", "types"),
    [
        ("qwen3.5-35b-a3b", 1, {"attn_qkv": "Q8_0", "ssm_beta": "F32", "ffn_down_exps": "Q5_K"}),
        ("qwen3.5-27b", 4, {"attn_qkv": "Q5_K", "ssm_beta": "Q8_0", "ffn_down": "Q6_K"}),
        ("gpt-oss-20b", 1, {"attn_q": "Q8_0", "ffn_gate_inp": "F32", "ffn_down_exps": "MXFP4"}),
        ("gemma4-26b-a4b", 1, {"attn_q": "Q8_0", "ffn_gate_up_exps": "Q4_K", "ffn_down_exps": "Q5_1"}),
        ("glm-4.7-flash", 2, {"attn_q_b": "Q4_K", "attn_k_b": "Q8_0", "ffn_down": "Q6_K"}),
    ],
)
def test_each_shape_has_its_types_and_the_walk(gatefuse, tmp_path, shape, layers, types):
    path = tmp_path / "generated.gguf"
    choice = ("--shape", shape, "--layers", layers, "--save", path, "--device", "cpu")
    (result,) = gatefuse.json("bench", "model", *choice, *ONE_STEP)
    assert (result["passed"], result["layers"]) == (True, layers)
    assert result["share_of_limit"] * result["limit_tokens_per_second"] == pytest.approx(
        result["tokens_per_second"]
    )
    described = gatefuse.json("inspect", path)
    tensors = {tensor["name"]: tensor for tensor in described["tensors"]}
    assert {name: tensors[f"blk.0.{name}.weight"]["type"].upper() for name in types} == types

    embedding = tensors["token_embd.weight"]
    row_bytes = embedding["bytes"] // embedding["shape"][0]
    packed = np.fromfile(path, np.uint8, 1024 * row_bytes, offset=embedding["offset"]).reshape(1024, -1)
    path.unlink()
    rows = gguf.dequantize(packed, gguf.GGMLQuantizationType[embedding["type"].upper()]) / 4
    assert np.mean(rows**2) == pytest.approx(1, abs=0.05)
    for lag in (1, 4, 200):
        expected = 0.6 * 0.995**lag + 0.15 * 0.7**lag
        assert np.mean(rows[lag:] * rows[:-lag]) == pytest.approx(expected, abs=0.04)


def test_kernel_sets_take_turns(gatefuse):
    choice = ("--layers", 1, "--device", "cpu", "--kernels", "portable,portable")
    assert [one["kernels"] for one in gatefuse.json("bench", "model", *choice, *ONE_STEP)] == ["portable"] * 2


def test_the_cache_takes_a_type(gatefuse, device):
    choice = (TINY / "gpt-oss.gguf", "--device", device, "--kv-type", "q8_0")
    (result,) = gatefuse.json("bench", "model", *choice, *ONE_STEP)
    assert (result["kv_type"], result["passed"]) == ("Q8_0", True)


def test_the_engine_decodes_with_each_sampling(gatefuse, device):
    tests = ("--requests", 3, "--prompt", 3, "--tokens", 100, "--long-prompt", 0, "--seconds", 0)
    results = gatefuse.json("bench", "engine", TINY / "qwen35moe.gguf", "--device", device, *tests)
    assert [(result["sampling"], result["requests"], result["passed"]) for result in results] == [
        (name, 3, True) for name in ("greedy", "default", "top-p", "all")
    ]
    for result in results:
        assert result["tokens_per_second"] == pytest.approx(
            result["share_of_greedy"] * results[0]["tokens_per_second"]
        )


@pytest.mark.parametrize("name", ["gpt-oss", "qwen35moe"])
def test_the_engine_times_first_tokens_with_each_cache(gatefuse, device, name):
    command = ("bench", "engine", TINY / f"{name}.gguf", "--device", device, "--requests", 0, "--seconds", 0)
    cold, prefix, edit = gatefuse.json(*command, "--long-prompt", 200, "--shared", 128)
    assert [(one["cache"], one["passed"]) for one in (cold, prefix, edit)] == [
        (cache, True) for cache in ("cold", "prefix", "edit")
    ]
    assert (cold["cached_tokens"], prefix["cached_tokens"]) == (0, 128)
    assert edit["cached_tokens"] <= 128
    assert edit["seconds"] == pytest.approx(edit["share_of_cold"] * cold["seconds"])
    assert "--shared: expected fewer" in gatefuse.error(*command, "--long-prompt", 200)


def test_rounds_are_timed_and_checked_with_a_head(gatefuse):
    shape = ("--shape", "qwen3.5-35b-a3b", "--layers", 1, "--device", "cpu")
    results = gatefuse.json(
        "bench", "drafts", *shape, "--drafts", 2, "--shortlist", 8, "--rounds", 3, "--seconds", 0
    )
    assert [(result["test"], result["drafts"], result["shortlist"]) for result in results] == [
        ("plain step", 0, None),
        ("step without drafts", 0, None),
        ("round of lookup", 2, None),
        ("whole round", 2, 31040),
    ]
    assert results[-1]["passed"] and results[-1]["difference"] < 0.05


def test_a_shape_cannot_grow(gatefuse):
    assert "at most the 24" in gatefuse.error("bench", "model", "--shape", "gpt-oss-20b", "--layers", 25)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_save_leaves_nothing(gatefuse, tmp_path, number):
    command = [gatefuse.path, "bench", "model", "--layers", "4", "--save", tmp_path / "model"]
    # A shell starts its background jobs with Ctrl-C ignored.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as process:
        while process.poll() is None and not list(tmp_path.glob(".gatefuse-*-1")):
            time.sleep(0.001)
        process.send_signal(number)
    assert process.returncode == -number
    assert list(tmp_path.iterdir()) == []


def test_inspect_says_what_a_model_lacks(gatefuse, model):
    described = gatefuse.json("inspect", model)
    assert (described["moe_problem"], described["devices"]) == (None, [])
    assert "qwen3moe." in described["model_problem"]
    assert "qwen3moe." in gatefuse.error("bench", "model", model)
