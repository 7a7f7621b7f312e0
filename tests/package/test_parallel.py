"""Expert parallelism on Gloo over loopback."""

import contextlib
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from model_files import RECIPES, write_model

from gatefuse.torch import ExpertParallelMoE, PackedMoE

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": ENVIRONMENT}


@contextlib.contextmanager
def started(folder, ranks, scenario):
    for recipe in ("qwen3moe", "qwen35moe", "gpt-oss", "deepseek-v3"):
        write_model(folder / f"{recipe}.gguf", RECIPES[recipe])
    write_model(folder / "scaled.gguf", replace(RECIPES["qwen2moe"], scales=True))
    script = Path(__file__).with_name("rank.py")
    processes = [
        subprocess.Popen([sys.executable, script, folder, str(rank), str(ranks), scenario], **PIPES)
        for rank in range(ranks)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize("shares", [["0 1 2 3", "4 5 6 7"], ["0 1 2", "3 4 5", "6 7"]], ids=len)
def test_ranks_give_the_result_of_one_process(tmp_path, shares):
    with started(tmp_path, len(shares), "compare") as processes:
        for process, share in zip(processes, shares, strict=True):
            output, errors = process.communicate(timeout=300)
            assert process.returncode == 0, errors
            assert output.splitlines()[-1] == share


@pytest.mark.parametrize(("ranks", "fate"), [(3, "SIGKILL"), (2, "SIGSTOP")])
def test_a_rank_that_dies_or_stalls_ends_the_others(tmp_path, ranks, fate):
    with started(tmp_path, ranks, fate) as processes:
        for rank, process in enumerate(processes[:-1]):
            errors = process.communicate(timeout=300)[1]
            assert process.returncode != 0
            assert f"rank {rank} of {ranks} lost another rank" in errors


def test_the_example_under_torchrun(layer_file):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    addresses = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    example = [ROOT / "examples/expert_parallel.py", layer_file, "--device", "cpu", "--check"]
    result = subprocess.run([*launcher, *addresses, *example], timeout=300, check=False, **PIPES)
    assert result.returncode == 0, result.stderr
    assert "rank 0: experts 0 to 3" in result.stdout
    assert "rank 1: experts 4 to 7" in result.stdout


def test_nccl_with_one_rank(layer_file, cuda, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        layer, whole = (kind.from_gguf(layer_file, device=cuda) for kind in (ExpertParallelMoE, PackedMoE))
        x = torch.randn(5, 256, device=cuda)
        assert torch.equal(layer(x), whole(x))
    finally:
        dist.destroy_process_group()
