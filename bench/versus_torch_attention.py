#!/usr/bin/env python3
"""Times PyTorch's scaled_dot_product_attention beside `gatefuse bench attention`, in one run.

On a GPU the peers are the flash and cuDNN back ends. On a CPU the peer is PyTorch's own choice, in the
benchmark's type and in float32. Options that this script does not know go to the gatefuse command.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
GPU_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
GRAPH_CALLS = 10  # as in the gatefuse command

Result = dict[str, Any]


def median_seconds(run: Callable[[], object], seconds: float) -> float:
    run()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peer_call(result: Result, dtype: torch.dtype) -> Callable[[], object]:
    """The same call as the result's, on Gaussian tensors with the same layout."""

    def heads(count: int) -> torch.Tensor:
        shape = (result["sequences"], result["keys"], count, result["size"])
        return torch.randn(shape, device=result["device"], dtype=dtype).transpose(1, 2)

    q, k, v = heads(result["heads"]), heads(result["kv_heads"]), heads(result["kv_heads"])
    grouped = result["heads"] != result["kv_heads"]
    return lambda: scaled_dot_product_attention(q, k, v, is_causal=result["causal"], enable_gqa=grouped)


def graph_seconds(call: Callable[[], object], seconds: float) -> float:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(GRAPH_CALLS):
            call()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return median_seconds(replay, seconds) / GRAPH_CALLS


def time_peers(result: Result, seconds: float) -> dict[str, float]:
    """Microseconds a call, for each peer that can serve the shape."""
    times = {}
    if result["device"] == "cpu":
        torch.set_num_threads(result["threads"])
        for name in dict.fromkeys([result["type"], "F32"]):
            times[f"PyTorch {name}"] = 1e6 * median_seconds(peer_call(result, TYPES[name]), seconds)
        return times
    call = peer_call(result, TYPES[result["type"]])
    for name, backend in GPU_BACKENDS.items():
        try:
            with sdpa_kernel(backend):
                times[name] = 1e6 * graph_seconds(call, seconds)
        except RuntimeError as error:
            print(f"{name} cannot serve {result['shape']}: {error}")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("gatefuse", help="the gatefuse command")
    parser.add_argument("--seconds", type=float, default=0.3, help="time spent on each measurement")
    parser.add_argument("--rounds", type=int, default=3, help="how often the two sides take turns")
    options, rest = parser.parse_known_args()
    command = [options.gatefuse, "bench", "attention", "--json", "--seconds", str(options.seconds), *rest]

    rounds = []
    for _ in range(max(options.rounds, 1)):
        finished = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        if finished.returncode != 0:
            raise SystemExit(finished.returncode)
        results: list[Result] = json.loads(finished.stdout)
        rounds.append([{"gatefuse": r["us_per_call"], **time_peers(r, options.seconds)} for r in results])

    cudnn = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
    print(f"{results[0]['hardware']}; PyTorch {torch.__version__}; cuDNN {cudnn}")
    print("TFLOP/s, and in brackets gatefuse's speed over the peer's")
    for result, times in zip(results, zip(*rounds, strict=True), strict=True):
        medians = {name: statistics.median(entry[name] for entry in times) for name in times[0]}
        work = result["tflops"] * result["us_per_call"]
        own = medians.pop("gatefuse")
        peers = "".join(f"  {name} {work / us:.3g} ({us / own:.2f}x)" for name, us in medians.items())
        print(f"{result['shape']:20} {result['keys']:6} tokens  gatefuse {work / own:.3g}{peers}")


if __name__ == "__main__":
    main()
