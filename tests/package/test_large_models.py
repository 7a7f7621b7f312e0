"""A model that does not fit the GPU's memory, as its users run it."""

import re

import numpy as np
import pytest
from native_models import RECIPES
from test_llm_generation import never_ending
from whole_models import write_whole_model

from gatefuse._llm_command import main
from gatefuse.llm import Model
from gatefuse.llm._loading import Loading
from gatefuse.serve._metrics import Metrics

SIZES = {"context": 32, "sequences": 1}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.gguf"
    write_whole_model(path, RECIPES["qwen3moe"], never_ending)
    return str(path)


def too_little(model):
    """A little less than all that its placement lists, which is given to the nearest 0.01 MB."""
    return f"{sum(map(float, re.findall(r'([0-9.]+) MB', model.placement))) - 0.02:.2f}MB"


def test_a_cap_brings_a_cache_which_is_counted(path, gpu):
    whole = Model(path, device=gpu, batch_invariant=True, **SIZES)
    capped = Model(path, device=gpu, batch_invariant=True, gpu_memory=too_little(whole), **SIZES)
    assert whole.statistics()["expert_slots"] == 0
    assert f"for {capped.statistics()['expert_slots']} of 12 experts" in capped.placement
    assert np.array_equal(capped.logits([1, 2, 3]), whole.logits([1, 2, 3]))
    metrics = Metrics(lambda: capped.statistics() | {"open": 0}).registry
    assert metrics.get_sample_value("gatefuse_experts_copied_total") >= 4
    assert metrics.get_sample_value("gatefuse_experts_on_cpu_total") == 0


def test_the_command_prints_the_split_or_refuses_with_the_sizes(path, gpu, capsys):
    command = ["run", path, "hello", "--raw", "--device", gpu, "--context", "32", "--max-tokens", "3"]
    assert main([*command, "--gpu-memory", too_little(Model(path, device=gpu, **SIZES))]) == 0
    assert re.search(r"\d+% found on the GPU, \d+% copied there, \d+% on the CPU", capsys.readouterr().err)
    assert main([*command, "--gpu-memory", "0.1MB"]) == 1
    assert re.search(r"needs [0-9.]+ MB on \S+, which has room for 0.10 MB", capsys.readouterr().err)


def test_a_cap_on_gpus_leaves_a_cpu_alone(path):
    assert Model(path, device="cpu", gpu_memory=1).placement == Model(path, device="cpu").placement


@pytest.mark.parametrize(
    ("size", "count"), [("12GB", 12 * 10**9), ("1.5 GiB", 3 * 2**29), ("800m", 8 * 10**8), (4096, 4096)]
)
def test_sizes_are_read(size, count):
    assert Loading(gpu_memory=size).gpu_memory == count


@pytest.mark.parametrize("size", ["12", "-1GB", "0GB", "GB", "1e3GB", "12 apples", "", 0, 1.5])
def test_other_sizes_are_refused(size):
    with pytest.raises(ValueError, match="gpu_memory: expected"):
        Loading(gpu_memory=size)
