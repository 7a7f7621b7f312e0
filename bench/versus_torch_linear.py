#!/usr/bin/env python3
"""Times `linear` on Q4_K weights beside PyTorch's dense matmul, which is cuBLAS on a GPU.

A figure is one call in a chain of matrices that together are far larger than the cache.
"""

import argparse
from typing import Any

import torch
from torch_timing import EXAMPLE, Call, as_graph, checked_error, hardware, median_seconds

import gatefuse

# Rows and columns: MiniMax-H3's QKV, output, gate and up, and down.
SHAPES = [21504, 5376, 5376, 7168, 28672, 5376, 5376, 14336]


def measure(rows: int, columns: int, options: argparse.Namespace) -> None:
    device = options.device
    count = max(2, options.megabytes * 10**6 * 16 // (9 * rows * columns))
    packed = [EXAMPLE["random_q4_k"](rows, columns, device=device) for _ in range(count)]
    dtype = getattr(torch, options.dtype)
    multiply: Any = gatefuse.transposed_matmul if options.transposed else gatefuse.linear
    dense = [gatefuse.dequantize(weights, out_dtype=dtype) for weights in packed]
    dense = dense if options.transposed else [weights.T for weights in dense]
    for tokens in options.tokens:
        x = torch.randn(tokens, len(dense[0]), device=device, dtype=dtype)
        out = x.new_empty(tokens, dense[0].shape[1])
        checked_error(multiply(x, packed[0]), x @ dense[0], 2e-2)

        def ours(x: torch.Tensor = x, out: torch.Tensor = out) -> None:
            for weights in packed:
                multiply(x, weights, out=out)

        def theirs(x: torch.Tensor = x, out: torch.Tensor = out) -> None:
            for weights in dense:
                torch.mm(x, weights, out=out)

        calls: dict[str, Call] = {"ours": ours, "theirs": theirs}
        if device == "cuda":
            calls = {name: as_graph(call) for name, call in calls.items()}
        own, peer = (time / count for time in median_seconds(calls, device, options.seconds).values())
        print(
            f"{rows:7}{columns:8}{tokens:7}{own * 1e6:10.1f}{packed[0].data.nbytes / own / 1e9:7.0f}"
            f"{2 * tokens * rows * columns / own / 1e12:9.1f}{peer * 1e6:10.1f}{peer / own:10.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2, 4, 8, 4096])
    parser.add_argument("--shapes", type=int, nargs="+", default=SHAPES, metavar="ROWS COLUMNS")
    parser.add_argument("--megabytes", type=int, default=800, help="of packed weights in a chain")
    parser.add_argument("--seconds", type=float, default=0.2, help="time spent on each size")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
    parser.add_argument(
        "--transposed", action="store_true", help="time transposed_matmul, as in a backward pass"
    )
    options = parser.parse_args()
    torch.manual_seed(0)
    print("   rows columns tokens        µs   GB/s  TFLOP/s  dense µs  speed-up")
    for rows, columns in zip(options.shapes[::2], options.shapes[1::2], strict=True):
        measure(rows, columns, options)
    print(hardware(options.device))


if __name__ == "__main__":
    main()
