#!/usr/bin/env python3
"""Times PackedExperts on Q4_K weights beside each implementation of transformers' bf16 experts.

The shape is Qwen3-30B-A3B's. A figure is one call in a chain of layers, each with its own weights and its own
random routing, so that the weights come from memory and not from the cache.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch_timing import EXAMPLE, Call, as_graph, checked_error, hardware, median_seconds
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import gatefuse
from gatefuse.torch import PackedExperts

TOP_K = 8
IMPLEMENTATIONS = ("eager", "batched_mm", "grouped_mm")


def make_layer(config: Any, device: str) -> tuple[PackedExperts, torch.nn.Module]:
    experts, hidden, ffn = config.num_experts, config.hidden_size, config.moe_intermediate_size
    merged = EXAMPLE["random_q4_k"](experts, 2 * ffn, hidden, device=device)
    down = EXAMPLE["random_q4_k"](experts, hidden, ffn, device=device)
    with torch.device("meta"):
        dense: Any = Qwen3MoeExperts(config)  # type: ignore[no-untyped-call]
    for name, weights in (("gate_up_proj", merged), ("down_proj", down)):
        setattr(dense, name, torch.nn.Parameter(gatefuse.dequantize(weights, out_dtype=torch.bfloat16)))
    return PackedExperts(merged[:, :ffn], merged[:, ffn:], down), dense


def measure(config: Any, layers: Sequence[Any], tokens: int, device: str, seconds: float) -> dict[str, float]:
    inputs = []
    for _ in layers:
        ids, weights = gatefuse.route(torch.randn(tokens, config.num_experts, device=device), TOP_K)
        x = torch.randn(tokens, config.hidden_size, device=device, dtype=torch.bfloat16)
        inputs.append((x, ids.long(), weights.to(x.dtype)))

    def chain(name: str) -> Any:
        def call() -> list[torch.Tensor]:
            if name != "gatefuse":
                config._experts_implementation = name
            return [pair[name != "gatefuse"](*given) for pair, given in zip(layers, inputs, strict=True)]

        return call

    calls: dict[str, Call] = {name: chain(name) for name in ("gatefuse", *IMPLEMENTATIONS)}
    for name in IMPLEMENTATIONS:
        checked_error(torch.cat(chain("gatefuse")()), torch.cat(chain(name)()), 4e-2)
    if device == "cuda":
        # The eager loop reads the ids on the host, which no graph can capture.
        calls |= {f"{name}, graph": as_graph(call) for name, call in calls.items() if name != "eager"}
    return {name: time / len(layers) for name, time in median_seconds(calls, device, seconds).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--layers", type=int, help="default: 16 on a GPU, 4 on the CPU")
    parser.add_argument(
        "--shape", type=int, nargs=3, default=[128, 2048, 768], metavar=("EXPERTS", "HIDDEN", "FFN")
    )
    parser.add_argument("--seconds", type=float, default=1, help="time spent on each size")
    options = parser.parse_args()

    torch.manual_seed(0)
    sizes = dict(zip(("num_experts", "hidden_size", "moe_intermediate_size"), options.shape, strict=True))
    config = transformers.AutoConfig.for_model("qwen3_moe", **sizes)
    count = options.layers or (16 if options.device == "cuda" else 4)
    layers = [make_layer(config, options.device) for _ in range(count)]
    with torch.no_grad():
        results = [
            measure(config, layers, tokens, options.device, options.seconds) for tokens in options.tokens
        ]
    print(f"{'µs a call, at tokens':22}" + "".join(f"{tokens:10}" for tokens in options.tokens))
    for name in results[0]:
        print(f"{name:22}" + "".join(f"{1e6 * times[name]:10.1f}" for times in results))
    print(f"{hardware(options.device)}; transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
