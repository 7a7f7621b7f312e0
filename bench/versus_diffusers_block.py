#!/usr/bin/env python3
"""Times one block of MiniMax-H3 as `load_transformer` gives it, beside diffusers' own on the same weights.

The peers are dense weights, eager and under torch.compile, and diffusers' GGUF path. The matrices are Q4_K,
but for the modulation's, whose rows allow only Q8_0.
"""

import argparse
import copy
from functools import partial
from typing import Any

import gguf
import peft
import torch
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerBlock
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from torch_timing import EXAMPLE, Call, checked_error, hardware, median_seconds

import gatefuse
from gatefuse.diffusers import pack_linears
from gatefuse.diffusers._minimax import fuse_blocks

HEAD_SIZE, PAIRS, TIME_SIZE = 128, 48, 2688
LORAS, RANK = 4, 32
# Calls between two waits. They are enough for a GPU to settle at its limit of power, as in a stack of blocks.
IN_A_ROW = 60


def random_weights(rows: int, columns: int, device: str) -> gatefuse.Packed:
    if columns % 256 == 0:
        return EXAMPLE["random_q4_k"](rows, columns, device=device)  # type: ignore[no-any-return]
    blocks = torch.randint(256, (rows, columns // 32, 34), dtype=torch.uint8, device=device)
    blocks[..., :2] = torch.tensor([columns**-0.5 / 74], dtype=torch.float16, device=device).view(torch.uint8)
    return gatefuse.packed(blocks.flatten(1), "Q8_0")


def make_blocks(hidden: int, heads: int, ffn: int, device: str) -> dict[str, Any]:
    with torch.device(device):
        dense = MiniMaxH3TransformerBlock(hidden, heads, HEAD_SIZE, ffn, TIME_SIZE, 1e-5, 1e-5).bfloat16()
    ours, theirs, weights = copy.deepcopy(dense), copy.deepcopy(dense), {}
    for name, layer in dense.named_modules():
        if not isinstance(layer, torch.nn.Linear):
            continue
        packed = weights[f"{name}.weight"] = random_weights(layer.out_features, layer.in_features, device)
        layer.weight.copy_(gatefuse.dequantize(packed))
        own = GGUFLinear(layer.in_features, layer.out_features, compute_dtype=torch.bfloat16, device="meta")
        own.weight = GGUFParameter(packed.data, quant_type=gguf.GGMLQuantizationType[packed.type])  # type: ignore[no-untyped-call]
        own.bias = layer.bias
        theirs.set_submodule(name, own)
    pack_linears(ours, weights)
    fuse_blocks(ours)
    adapted, names = copy.deepcopy(ours), [str(index) for index in range(LORAS)]
    for name in names:
        targets = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]
        peft.inject_adapter_in_model(peft.LoraConfig(r=RANK, target_modules=targets), adapted, name)
    for module in adapted.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_adapter(names)
            for up in module.lora_B.values():
                up.get_parameter("weight").normal_(std=0.01)
    return {"gatefuse": ours, f"with {LORAS} LoRAs": adapted, "dense": dense, "diffusers' GGUF": theirs}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096])
    parser.add_argument(
        "--shape", type=int, nargs=3, default=[5376, 56, 14336], metavar=("HIDDEN", "HEADS", "FFN")
    )
    parser.add_argument("--seconds", type=float, default=1, help="time spent on each size")
    parser.add_argument("--eager-only", action="store_true", help="leave torch.compile out")
    options = parser.parse_args()
    torch.manual_seed(0)
    device, (hidden, heads, ffn) = options.device, options.shape
    blocks = make_blocks(hidden, heads, ffn, device)
    if not options.eager_only:
        blocks["dense, compiled"] = torch.compile(blocks["dense"], fullgraph=True, dynamic=False)

    count = IN_A_ROW if device == "cuda" else 1

    def in_a_row(block: Any, inputs: tuple[Any, ...]) -> None:
        for _ in range(count):
            block(*inputs)

    print("tokens" + "".join(f"{name:>17}" for name in blocks) + "   (ms)")
    for tokens in options.tokens:
        x = torch.randn(1, tokens, hidden, device=device, dtype=torch.bfloat16)
        angles = torch.randn(tokens, PAIRS, device=device).repeat(1, 2)
        rows = torch.arange(tokens, device=device) * 3 // tokens
        inputs = x, torch.randn(1, TIME_SIZE, device=device), rows, (angles.cos(), angles.sin())
        checked_error(blocks["gatefuse"](*inputs) - x, blocks["dense"](*inputs) - x, 5e-2)
        calls: dict[str, Call] = {name: partial(in_a_row, block, inputs) for name, block in blocks.items()}
        times = median_seconds(calls, device, options.seconds, sustained=True)
        print(f"{tokens:6}" + "".join(f"{1e3 * time / count:17.2f}" for time in times.values()), flush=True)
    print(hardware(device))


if __name__ == "__main__":
    main()
