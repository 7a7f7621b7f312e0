"""What the Python benchmarks share: timing in turns, CUDA graphs, and the example block."""

import platform
import runpy
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

Call = Callable[[], object]

EXAMPLE: dict[str, Any] = runpy.run_path(str(Path(__file__).parents[1] / "examples/diffusion_block.py"))


def hardware(device: str) -> str:
    name = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU"
    return f"{name}; PyTorch {torch.__version__}"


def as_graph(call: Call) -> Call:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def median_seconds(
    calls: Mapping[str, Call], device: str, seconds: float, sustained: bool = False
) -> dict[str, float]:
    """The calls take turns, so that a drift of the machine's speed falls on all alike.

    A GPU at its limit of power runs faster for a while after lighter work. So if `sustained`, each timed call
    follows one of its own kind.
    """

    def timed(call: Call) -> float:
        start = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def after_itself(call: Call) -> float:
        timed(call)
        return timed(call)

    if not sustained:
        for call in calls.values():
            timed(call)
    rounds: list[list[float]] = []
    while len(rounds) < 3 or sum(map(sum, rounds)) < seconds:
        rounds.append([(after_itself if sustained else timed)(call) for call in calls.values()])
    return {
        name: statistics.median(times) for name, times in zip(calls, zip(*rounds, strict=True), strict=True)
    }


def checked_error(result: torch.Tensor, expected: torch.Tensor, tolerance: float) -> float:
    error = float((result.float() - expected.float()).norm() / expected.float().norm())
    if not error <= tolerance:
        raise SystemExit(f"the results differ by {error:.1e}, which is more than {tolerance:.0e}")
    return error
