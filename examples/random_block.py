#!/usr/bin/env python3
"""Writes a small GGUF file with random weights and a random input, for diffusion_block or vit_block."""

import argparse

import gguf
import numpy as np
from numpy.typing import NDArray

HIDDEN, HEADS, FFN, TOKENS, TILES, TABLE_ROWS = 192, 2, 320, 67, 3, 3
Type = gguf.GGMLQuantizationType


def write_block(kind: str, path: str) -> None:
    random = np.random.default_rng(1)
    writer = gguf.GGUFWriter(path, kind)

    def gaussian(*shape: int, mean: float = 0, spread: float = 0.3) -> NDArray[np.float32]:
        return random.normal(mean, spread, shape).astype(np.float32)

    def add_packed(name: str, rows: int, columns: int, packed: Type, gain: float = 1) -> None:
        weight = gaussian(rows, columns, spread=gain / columns**0.5)
        writer.add_tensor(name, gguf.quantize(weight, packed), raw_dtype=packed)

    size, pairs = (128, 48) if kind == "diffusion" else (64, 24)
    add_packed("qkv", 3 * HEADS * size, HIDDEN, Type.Q8_0)
    add_packed("attention_out", HIDDEN, HEADS * size, Type.Q5_0, gain=4)
    add_packed("mlp_in", 2 * FFN, HIDDEN, Type.Q5_0, gain=2)
    add_packed("mlp_out", HIDDEN, FFN, Type.Q8_0, gain=0.5)
    angles = gaussian(TOKENS, pairs, spread=3)
    writer.add_tensor("cos", np.cos(angles))
    writer.add_tensor("sin", np.sin(angles))
    for name in ("attention_norm", "mlp_norm"):
        writer.add_tensor(name, gaussian(HIDDEN, mean=1))

    if kind == "diffusion":
        writer.add_tensor("x", gaussian(TOKENS, HIDDEN, spread=1))
        writer.add_tensor("modulation", gaussian(TABLE_ROWS, 6 * HIDDEN))
        writer.add_tensor("rows", random.integers(TABLE_ROWS, size=TOKENS, dtype=np.int32))
        for name in ("q_norm", "k_norm"):
            writer.add_tensor(name, gaussian(size, mean=1))
    else:
        writer.add_tensor("x", gaussian(TILES, TOKENS, HIDDEN, spread=1))
        writer.add_tensor("qkv_bias", gaussian(HEADS, 3 * size))
        writer.add_tensor("mlp_in_bias", gaussian(2 * FFN))
        for name in ("attention_out_bias", "attention_scale", "mlp_out_bias", "mlp_scale"):
            writer.add_tensor(name, gaussian(HIDDEN))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["diffusion", "vit"])
    parser.add_argument("path")
    options = parser.parse_args()
    write_block(options.kind, options.path)
