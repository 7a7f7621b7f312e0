"""Runs the example's training on real Granite, packed and decoded, and prints both lists of losses as JSON.

Usage: fine_tuning.py granite.gguf
"""

import copy
import json
import runpy
import sys
from pathlib import Path

import accelerate
import torch
import transformers

import gatefuse
from gatefuse.torch import PackedEmbedding, PackedLinear, PackedMoE, load_gguf

ROOT = Path(__file__).parents[2]


def decoded(packed):
    def values(module, name="weight"):
        return gatefuse.dequantize(gatefuse.packed(*module._arguments()[name]), out_dtype=torch.float32)

    tensors = {name: one for name, one in packed.state_dict().items() if name.endswith("norm.weight")}
    for name, module in packed.named_modules():
        if isinstance(module, PackedLinear | PackedEmbedding):
            tensors[f"{name}.weight"] = values(module)
        elif isinstance(module, PackedMoE):
            tensors[f"{name}.router.weight"] = values(module, "router")
            tensors[f"{name}.experts.gate_up_proj"] = torch.cat(
                [values(module, "gate"), values(module, "up")], 1
            )
            tensors[f"{name}.experts.down_proj"] = values(module, "down")
    with accelerate.init_empty_weights():
        dense = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(packed.config))
    dense.load_state_dict(tensors, assign=True)
    return dense


if __name__ == "__main__":
    fine_tune = runpy.run_path(str(ROOT / "examples/fine_tune.py"))["fine_tune"]
    packed, tokenizer = load_gguf(sys.argv[1])
    models = {"packed": packed, "decoded": decoded(packed)}
    ids = tokenizer(
        "gatefuse keeps a model's weights packed while PEFT trains an adapter beside them."
    ).input_ids
    print(
        json.dumps(
            {name: fine_tune(model, ids, Path(name), 5, len(ids), 2e-4) for name, model in models.items()}
        )
    )
