"""What `gatefuse bench moe` reports. How fast it is belongs to no test."""

import re

import pytest
from model_files import EXPERTS, RECIPES, write_model

QUICK = ("bench", "moe", "--seconds", 0, "--samples", 2)

# Hidden size, then the bytes of gate, up and down for one expert in a first layer, experts used, experts,
# and the bytes of the shared expert. The two largest shapes need too much memory for a test.
Q4_K, Q6_K, Q8_0, MXFP4 = 144 / 256, 210 / 256, 34 / 32, 17 / 32
SHAPES = {
    "qwen3-30b-a3b": (2048, 768 * (2 * Q4_K + Q6_K), 8, 128, 0),
    "qwen3.5-35b-a3b": (2048, 512 * (2 * Q4_K + Q6_K), 8, 256, 512 * (2 * Q4_K + Q6_K)),
    "qwen1.5-moe": (2048, 1408 * (2 * Q4_K + Q8_0), 4, 60, 5632 * (2 * Q4_K + Q6_K)),
    "olmoe": (2048, 1024 * (2 * Q4_K + Q6_K), 8, 64, 0),
    "granite-1b-a400m": (1024, 512 * (2 * Q4_K + Q6_K), 8, 32, 0),
    "gpt-oss-20b": (2880, 2880 * 3 * MXFP4, 4, 32, 0),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shape(gatefuse, device, name):
    hidden, expert_bytes, used, experts, shared_bytes = SHAPES[name]
    (result,) = gatefuse.json(*QUICK, "--shape", name, "--device", device, "--layers", 1, "--tokens", 1)
    assert result["passed"]
    assert result["experts_used"] == used
    assert result["bytes_read"] == hidden * (used * expert_bytes + 4 * experts + shared_bytes)


@pytest.mark.parametrize("name", ["qwen35moe", "granitemoe", "gpt-oss"])
def test_file(gatefuse, device, tmp_path, name):
    path = write_model(tmp_path / "model.gguf", RECIPES[name])
    results = gatefuse.json(*QUICK, path, "--device", device, "--tokens", "1,70", "--precision", "exact")
    assert [(result["tokens"], result["experts_used"]) for result in results] == [(1, 3), (70, EXPERTS)]
    for result in results:
        assert (result["layers"], result["precision"], result["passed"]) == (2, "exact", True)
        assert 0 < result["error"] <= result["error_bound"]
        assert 0 < result["fastest_us"] <= result["us_per_block"]
        assert result["share_of_limit"] == pytest.approx(result["limit_us"] / result["us_per_block"])
        assert sum(result["stages_us"].values()) > 0


def test_every_kernel_set_in_one_run(gatefuse, model, device):
    names = re.search(rf"^{device}\b.*?kernels: (.*?)$", gatefuse.output("devices"), re.M | re.S)[1].split(
        ", "
    )
    results = gatefuse.json(*QUICK, model, "--device", device, "--tokens", 5, "--kernels", ",".join(names))
    assert [result["kernels"] for result in results] == names


def test_a_chain_in_each_format(gatefuse, device):
    options = ("--shape", "granite-1b-a400m", "--device", device, "--layers", 1, "--tokens", 1)
    results = gatefuse.json(*QUICK, *options, "--types", "q2_k,IQ4_NL")
    assert [(result["formats"], result["passed"]) for result in results] == [("Q2_K", True), ("IQ4_NL", True)]
    assert [result["bytes_read"] for result in results] == [
        1024 * (8 * 3 * 512 * size + 4 * 32) for size in (84 / 256, 18 / 32)
    ]
    assert "'Q8_K'" in gatefuse.error(*QUICK, "--types", "Q8_K")
    assert "whole blocks of Q4_K" in gatefuse.error(*QUICK, "--shape", "gpt-oss-20b", "--types", "Q4_K")


def test_skew_concentrates_the_load(gatefuse):
    options = ("--shape", "granite-1b-a400m", "--layers", 1, "--tokens", 48)
    (uniform,), (skewed,) = (gatefuse.json(*QUICK, *options, "--skew", skew) for skew in (0, 2))
    assert skewed["busiest_expert_tokens"] > 1.5 * uniform["busiest_expert_tokens"]
    assert skewed["experts_used"] < uniform["experts_used"] == 32


def test_table_and_cache_warning(gatefuse, model):
    result = gatefuse.run(*QUICK, model, "--device", "cpu", "--tokens", "1,2")
    assert result.returncode == 0
    assert re.findall(r"^Q4_K\+Q6_K +(\d+) .* ok$", result.stdout, re.M) == ["1", "2"]
    assert "four times the cache" in result.stderr


def test_too_many_layers(gatefuse, model):
    assert "the file's 2, got 3" in gatefuse.error(*QUICK, model, "--layers", 3)
    assert "TB" in gatefuse.error(*QUICK, "--shape", "deepseek-v3", "--layers", 256)
