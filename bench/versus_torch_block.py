#!/usr/bin/env python3
"""Times examples/diffusion_block.py on Q4_K weights, beside PyTorch eager and torch.compile on dense ones.

The shape is MiniMax-H3's. PyTorch gets the decoded weights in the activations' type, its own fused rms_norm
and its choice of attention kernel.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu
from torch_timing import EXAMPLE, checked_error, hardware, median_seconds

import gatefuse


def dense_block(
    x: torch.Tensor, weights: dict[str, torch.Tensor], given: dict[str, torch.Tensor]
) -> torch.Tensor:
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = given["modulation"][given["rows"]].unbind(1)
    cos, sin = given["cos"][:, None].to(x.dtype), given["sin"][:, None].to(x.dtype)

    def norm(values: torch.Tensor, name: str) -> torch.Tensor:
        return rms_norm(values, values.shape[-1:], weights[name], 1e-6)

    def rotate(heads: torch.Tensor) -> torch.Tensor:
        first, second, rest = heads.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos, rest], dim=-1)

    panel = linear(torch.addcmul(shift, norm(x, "attention_norm"), 1 + scale), weights["qkv"])
    q, k, v = panel.view(len(x), 3, -1, len(weights["q_norm"])).unbind(1)
    q, k, v = (
        part.transpose(0, 1)[None] for part in (rotate(norm(q, "q_norm")), rotate(norm(k, "k_norm")), v)
    )
    attended = scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)
    x = torch.addcmul(x, gate, linear(attended, weights["attention_out"]))
    first, second = linear(
        torch.addcmul(mlp_shift, norm(x, "mlp_norm"), 1 + mlp_scale), weights["mlp_in"]
    ).chunk(2, 1)
    return torch.addcmul(x, mlp_gate, linear(silu(first) * second, weights["mlp_out"]))


def measure(options: argparse.Namespace, tokens: int, compiled: Any) -> str:
    dtype = getattr(torch, options.dtype or ("bfloat16" if options.device == "cuda" else "float32"))
    x, weights, given = EXAMPLE["random_block"](tokens, *options.shape, options.device, dtype)
    dense = {
        name: gatefuse.dequantize(value, out_dtype=dtype) if isinstance(value, gatefuse.Packed) else value
        for name, value in vars(weights).items()
    }
    calls: dict[str, Callable[[], Any]] = {
        "gatefuse": lambda: EXAMPLE["block"](x.clone(), weights, given),
        "eager": lambda: dense_block(x, dense, vars(given)),
    }
    if not options.eager_only:
        calls["compiled"] = lambda: compiled(x, dense, vars(given))
    error = checked_error(calls["gatefuse"]() - x, calls["eager"]() - x, 5e-2)
    times = median_seconds(calls, options.device, options.seconds)
    figures = "".join(
        f"{1e3 * times[name]:15.2f}" if name in times else f"{'-':>15}"
        for name in ("gatefuse", "eager", "compiled")
    )
    return f"{tokens:6}{figures}{error:12.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument(
        "--tokens", type=int, nargs="+", help="default: 2048 and 8192 on a GPU, 64 on the CPU"
    )
    parser.add_argument(
        "--shape", type=int, nargs=3, default=[5376, 56, 14336], metavar=("HIDDEN", "HEADS", "FFN")
    )
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16 on a GPU"
    )
    parser.add_argument("--seconds", type=float, default=1, help="time spent on each size")
    parser.add_argument("--eager-only", action="store_true", help="leave torch.compile out")
    options = parser.parse_args()

    torch.manual_seed(0)
    compiled = torch.compile(dense_block, fullgraph=True, dynamic=False)
    print(f"tokens{'gatefuse ms':>15}{'eager ms':>15}{'compiled ms':>15}{'difference':>12}")
    for tokens in options.tokens or ([2048, 8192] if options.device == "cuda" else [64]):
        print(measure(options, tokens, compiled), flush=True)
    print(hardware(options.device))


if __name__ == "__main__":
    main()
