#!/usr/bin/env python3
"""What a LoRA costs the engine's decoding. The adapter is random, and covers all that the engine applies."""

import argparse
import re
import statistics
import tempfile
from pathlib import Path

import gguf
import numpy as np

import gatefuse
from gatefuse.llm import Model, Tokenizer

TARGETS = r"blk\.\d+\.(attn_(q|k|v|qkv|gate|qkv_gate|output)|ssm_out|ffn_(gate|up|down))\.weight"


def write_adapter(path: Path, model: str, rank: int) -> int:
    """Gives the number of matrices that it adapts."""
    generator = np.random.default_rng(0)
    with gatefuse.open_gguf(model) as file:
        writer = gguf.GGUFWriter(path, file.metadata["general.architecture"])
        shapes = {name: file.tensors[name].shape for name in file.tensors if re.fullmatch(TARGETS, name)}
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for name, (rows, columns) in shapes.items():
        for side, shape in (("a", (rank, columns)), ("b", (rows, rank))):
            writer.add_tensor(f"{name}.lora_{side}", generator.standard_normal(shape, np.float32) / 100)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return len(shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--vocabulary", metavar="FILE", help="a real one, for a model with random weights")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3, help="after one to warm up")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_gguf(options.vocabulary or options.file)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "adapter.gguf")
        count = write_adapter(path, options.file, options.rank)
        settings = {"device": options.device, "context": options.tokens + 64, "draft": "none"}
        models = [Model(options.file, tokenizer=tokenizer, lora=lora, **settings) for lora in (None, path)]

    def speed(model: Model) -> float:
        reply = model.stream("A list:", raw=True, max_tokens=options.tokens, ignore_eos=True).wait()
        return (len(reply.ids) - 1) / reply.decode_seconds

    rounds = [[speed(model) for model in models] for _ in range(options.rounds + 1)]
    plain, adapted = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
    print(
        f"{plain:.1f} tokens/s; {adapted:.1f} with {count} matrices adapted, {plain / adapted - 1:+.1%} time"
    )


if __name__ == "__main__":
    main()
