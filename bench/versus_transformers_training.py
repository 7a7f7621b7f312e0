#!/usr/bin/env python3
"""Times a step of LoRA training at Qwen3-30B-A3B's shape on Q4_K weights, beside transformers on bf16 ones.

Both adapt the projections of attention, with gradient checkpointing and AdamW. The layers are copies of one
random layer. The two models run one after the other, since the dense one takes 61 GB.
"""

import argparse
import copy
import gc
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from random_model import write_random_model
from torch_timing import hardware, median_seconds

import gatefuse
from gatefuse.torch import PackedEmbedding, PackedLinear, load_gguf


@torch.no_grad()
def decoded(packed: Any) -> Any:
    def values(module: Any, name: str = "weight") -> Any:
        return gatefuse.dequantize(gatefuse.packed(*module._arguments()[name]))

    with packed.device:
        dense = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(packed.config), dtype=packed.dtype
        )  # type: ignore[no-untyped-call]
    for name, module in packed.named_modules():
        if isinstance(module, PackedLinear | PackedEmbedding):
            dense.get_submodule(name).weight.copy_(values(module))
    own, theirs = packed.model.layers[0].mlp, dense.model.layers[0].mlp
    theirs.gate.weight.copy_(values(own, "router"))
    theirs.experts.gate_up_proj.copy_(torch.cat([values(own, "gate"), values(own, "up")], dim=1))
    theirs.experts.down_proj.copy_(values(own, "down"))
    return dense


def measure(name: str, model: Any, options: argparse.Namespace) -> None:
    model.model.layers.extend(copy.deepcopy(model.model.layers[0]) for _ in range(options.layers - 1))
    model.config.num_hidden_layers = options.layers
    model.gradient_checkpointing_enable()
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    model = peft.get_peft_model(model, settings).train()
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], fused=True)
    ids, losses = torch.randint(options.vocabulary, (1, options.tokens), device=options.device), []

    def step() -> None:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    is_gpu = options.device == "cuda"
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = median_seconds({name: step}, options.device, options.seconds)[name]
    peak = f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB at the peak, " if is_gpu else ""
    print(
        f"{name}: {1e3 * seconds:.0f} ms a step, {peak}loss {losses[0]:.3f} and then {losses[3]:.3f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    for name, default in (("layers", 48), ("experts", 128), ("vocabulary", 151936), ("tokens", 2048)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--seconds", type=float, default=2, help="time spent on each model")
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write_random_model(path, 1, options.experts, options.vocabulary)
        measure("gatefuse", load_gguf(path, options.device)[0], options)
        gc.collect()
        torch.cuda.empty_cache()
        dense = decoded(load_gguf(path, options.device)[0])
        measure(f"transformers ({dense.config._experts_implementation})", dense, options)
    print(hardware(options.device))


if __name__ == "__main__":
    main()
