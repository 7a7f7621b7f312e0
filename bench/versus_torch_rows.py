#!/usr/bin/env python3
"""Times the row-wise operators in eager PyTorch beside `gatefuse bench`, in one run.

The shape is MiniMax-H3's. PyTorch gets its own fused rms_norm, tables in the activations' type and, on a
GPU, a CUDA graph, so that Python's overhead does not count. Unknown options go to the gatefuse command.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import rms_norm, silu

HIDDEN, HEADS, SIZE, PAIRS, FFN, TABLE_ROWS = 5376, 56, 128, 48, 14336, 3
TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
GRAPH_CALLS = 16

Call = Callable[[], object]


@dataclass
class Maker:
    tokens: int
    dtype: torch.dtype
    device: str

    def gaussian(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device).to(self.dtype)

    def rows(self, *shape: int) -> torch.Tensor:
        return self.gaussian(self.tokens, *shape)

    def count(self) -> torch.Tensor:
        return torch.arange(self.tokens, device=self.device)


def residual_norm(make: Maker) -> Call:
    x, y, weight = make.rows(HIDDEN), make.rows(HIDDEN), make.gaussian(HIDDEN)
    gate, scale, shift = (0.2 * make.gaussian(3, TABLE_ROWS, HIDDEN)).unbind()
    rows = make.count() * TABLE_ROWS // make.tokens

    def call() -> torch.Tensor:
        x.addcmul_(gate.index_select(0, rows), y)
        normed = rms_norm(x, [HIDDEN], weight, 1e-6)
        return shift.index_select(0, rows).addcmul_(normed, (1 + scale).index_select(0, rows))

    return call


def qk_norm_rope(make: Maker) -> Call:
    panel, weight, angles = make.rows(3, HEADS, SIZE), make.gaussian(SIZE), make.rows(1, PAIRS)
    cos, sin = angles.cos(), angles.sin()

    def prepare(heads: torch.Tensor) -> torch.Tensor:
        normed = rms_norm(heads, [SIZE], weight, 1e-6)
        first, second = normed[..., :PAIRS], normed[..., PAIRS : 2 * PAIRS]
        crossed = first * sin
        first.mul_(cos).addcmul_(second, sin, value=-1)
        torch.addcmul(crossed, second, cos, out=second)
        return normed

    return lambda: (prepare(panel[:, 0]), prepare(panel[:, 1]))


def gated_activation(make: Maker) -> Call:
    gate, up = make.rows(2, FFN).unbind(1)
    return lambda: silu(gate).mul_(up)


def split_qkv(make: Maker) -> Call:
    parts = make.rows(3, HEADS * SIZE).unbind(1)
    outputs = [part.clone() for part in parts]
    return lambda: [output.copy_(part) for output, part in zip(outputs, parts, strict=True)]


def kv_append(make: Maker) -> Call:
    parts = make.rows(3, HEADS, SIZE).unbind(1)[1:]
    caches = [part[None].clone() for part in parts]
    places = (torch.zeros_like(make.count()), make.count())
    return lambda: [cache.index_put_(places, part) for cache, part in zip(caches, parts, strict=True)]


PEERS = {
    peer.__name__: peer for peer in (residual_norm, qk_norm_rope, gated_activation, split_qkv, kv_append)
}


def as_graph(call: Call) -> Call:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(GRAPH_CALLS):
            call()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay


def peer_microseconds(result: dict[str, Any], seconds: float) -> float:
    on_cpu = result["device"] == "cpu"
    if on_cpu:
        torch.set_num_threads(result["threads"])
    call = PEERS[result["operator"]](Maker(result["tokens"], TYPES[result["type"]], result["device"]))
    run = call if on_cpu else as_graph(call)
    run()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times) / (1 if on_cpu else GRAPH_CALLS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("gatefuse", help="the gatefuse command")
    parser.add_argument("--operators", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--seconds", type=float, default=0.3, help="time spent on each measurement")
    options, rest = parser.parse_known_args()

    print(f"{'operator':18}{'tokens':>7}{'µs':>11}{'GB/s':>9}{'share':>7}{'PyTorch µs':>12}{'speed':>8}")
    for operator in options.operators:
        command = [options.gatefuse, "bench", operator, "--json", "--shape", "minimax-h3", *rest]
        finished = subprocess.run(
            [*command, "--seconds", str(options.seconds)], stdout=subprocess.PIPE, check=False
        )
        if finished.returncode != 0:
            raise SystemExit(finished.returncode)
        for result in json.loads(finished.stdout):
            own, peer = result["us_per_call"], peer_microseconds(result, options.seconds)
            rates = f"{result['gb_per_second']:9.1f}{result['share_of_limit']:7.0%}"
            print(
                f"{operator:18}{result['tokens']:7}{own:11.2f}{rates}{peer:12.2f}{peer / own:7.2f}x",
                flush=True,
            )
    print(f"{result['hardware']}; {result['type']}; PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
