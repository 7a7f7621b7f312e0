"""Writes a GGUF file with the shapes of Qwen3-30B-A3B and random Q4_K weights. It needs PyPI's gguf."""

from pathlib import Path

import gguf
import numpy as np
from torch_timing import EXAMPLE

HIDDEN, FFN, HEADS, KEY_HEADS, HEAD_SIZE = 2048, 768, 32, 4, 128


def write_random_model(path: Path, layers: int, experts: int, vocabulary: int) -> None:
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(layers)
    writer.add_context_length(40960)
    writer.add_embedding_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(8)

    def add(names: list[str], *shape: int) -> None:
        """The tensors share their values, which is quicker to make and no quicker to run."""
        if len(shape) == 1:
            data, kind = np.ones(shape, np.float32), None
        else:
            data, kind = (
                EXAMPLE["random_q4_k"](*shape, device="cpu").data.numpy(),
                gguf.GGMLQuantizationType.Q4_K,
            )
        for name in names:
            writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)

    def in_layers(*names: str) -> list[str]:
        return [f"blk.{layer}.{name}" for layer in range(layers) for name in names]

    add(["token_embd", "output"], vocabulary, HIDDEN)
    add(["output_norm", *in_layers("attn_norm", "ffn_norm")], HIDDEN)
    add(in_layers("attn_q_norm", "attn_k_norm"), HEAD_SIZE)
    add(in_layers("attn_q"), HEADS * HEAD_SIZE, HIDDEN)
    add(in_layers("attn_k", "attn_v"), KEY_HEADS * HEAD_SIZE, HIDDEN)
    add(in_layers("attn_output"), HIDDEN, HEADS * HEAD_SIZE)
    add(in_layers("ffn_gate_exps", "ffn_up_exps"), experts, FFN, HIDDEN)
    add(in_layers("ffn_down_exps"), experts, HIDDEN, FFN)
    generator = np.random.default_rng(0)
    for name in in_layers("ffn_gate_inp.weight"):
        writer.add_tensor(name, generator.standard_normal((experts, HIDDEN), np.float32) / HIDDEN**0.5)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
