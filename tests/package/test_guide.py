"""The guide's examples, the example programs and the benchmarks."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from guides import run_examples
from whole_models import RECIPES, with_vocabulary, write_whole_model

import gatefuse
import gatefuse.torch

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/python.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page",
    [ROOT / f"docs/{name}.md" for name in ("python", "models", "tools", "lora")],
    ids=lambda page: page.name,
)
def test_the_guide_runs_and_prints_what_its_comments_say(tmp_path, monkeypatch, page):
    write_whole_model(tmp_path / "model.gguf", RECIPES["qwen3moe"], with_vocabulary)
    monkeypatch.chdir(tmp_path)
    # In place of what torchrun would set up.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("LOCAL_RANK", "0")
    join, alone = dist.init_process_group, {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    monkeypatch.setattr(dist, "init_process_group", lambda *given, **more: join(*given, **more, **alone))

    assert run_examples(page) > 0


def test_the_guide_names_all_that_is_public():
    for name in {*gatefuse.__all__, *gatefuse.torch.__all__}:
        assert re.search(rf"`(gatefuse\.)?{name}\b", GUIDE), name


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("examples/diffusion_block.py", r"standard deviation is \d\.\d\d"),
        ("bench/versus_torch_block.py --shape 256 2 256 --tokens 9 --seconds 0 --eager-only", r"\n +9 +\d"),
        ("bench/versus_transformers_experts.py --shape 8 256 256 --tokens 2 --seconds 0", r"grouped_mm +\d"),
        ("bench/versus_torch_linear.py --shapes 64 256 --megabytes 0 --tokens 3 --seconds 0", r" 256 +3 +\d"),
        (
            "bench/versus_torch_linear.py --shapes 64 256 --megabytes 0 --tokens 3 --seconds 0 --transposed",
            r" 256 +3 +\d",
        ),
        ("bench/python_model.py --random 1 --experts 8 --vocabulary 64 --tokens 2", r"\d times the file's"),
        ("bench/python_overhead.py --rounds 1 LIBRARY", r"moe_experts: C .*PyTorch \+"),
        (
            "bench/versus_diffusers_block.py --shape 256 2 256 --tokens 9 --seconds 0 --eager-only",
            r"\n +9 +\d",
        ),
        (
            "bench/versus_transformers_training.py --layers 1 --experts 8 --vocabulary 9 "
            "--tokens 2 --seconds 0",
            r"transformers .* ms a step",
        ),
    ],
)
def test_a_program_runs(command, expected, torch_device, monkeypatch, capsys):
    """The comparisons check their own results."""
    script, *arguments = command.split()
    if "LIBRARY" in arguments:
        arguments[-1] = os.environ.get("GATEFUSE_LIBRARY") or pytest.skip("GATEFUSE_LIBRARY is not set")
    monkeypatch.setattr(sys, "argv", [script, *arguments, "--device", torch_device])
    monkeypatch.syspath_prepend(ROOT / "bench")
    try:
        runpy.run_path(str(ROOT / script), run_name="__main__")
    finally:
        gatefuse.set_threads(0)
    assert re.search(expected, capsys.readouterr().out)


def test_the_table_of_architectures_is_the_registry():
    table = (
        (ROOT / "docs/models.md").read_text(encoding="utf-8").split("\n| Architecture")[1].split("\n\n")[0]
    )
    assert sorted(re.findall("`(.+?)`", table)) == sorted(gatefuse._native.architectures())
