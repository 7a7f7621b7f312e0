#!/usr/bin/env python3
"""Loads a model with load_gguf and generates. Prints the peak memory against the file's size, and the speed.

Before the measurement, every weight is read once, as a long text would read it. What PyTorch and transformers
take once imported, and the KV cache, are taken off. It needs Linux.
"""

import argparse
import importlib
import re
import tempfile
import time
from pathlib import Path

import torch
from torch_timing import hardware

from gatefuse.torch import load_gguf


def host_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def measure(file: Path, options: argparse.Namespace) -> None:
    on_gpu = options.device == "cuda"

    for name in ("auto.modeling_auto", "llama.modeling_llama"):
        importlib.import_module(f"transformers.models.{name}")
    if on_gpu:
        torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")  # cuBLAS takes a workspace
    before = torch.cuda.memory_allocated() if on_gpu else host_bytes("VmRSS")
    start = time.perf_counter()
    model, _tokenizer = load_gguf(file, options.device)
    print(f"loaded in {time.perf_counter() - start:.2f} s")
    for parameter in model.parameters():
        parameter.max()

    torch.manual_seed(0)
    prompt = torch.randint(model.config.vocab_size, (1, options.prompt), device=options.device)
    times = []
    for count in (1, 1, 1 + options.tokens):
        start = time.perf_counter()
        output = model.generate(
            prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, return_dict_in_generate=True
        )
        output.sequences.cpu()
        times.append(time.perf_counter() - start)
    prefill, decode = options.prompt / times[1], options.tokens / (times[2] - times[1])
    print(f"prefill {prefill:.0f} tokens/s, decode {decode:.1f}")

    cache = sum(layer.keys.nbytes + layer.values.nbytes for layer in output.past_key_values.layers)
    peak = torch.cuda.max_memory_allocated() if on_gpu else host_bytes("VmHWM")
    size, own = file.stat().st_size, peak - before - cache
    print(
        f"peak {peak / 1e6:.0f} MB - PyTorch {before / 1e6:.0f} MB - KV cache {cache / 1e6:.0f} MB"
        f" = {own / 1e6:.0f} MB, which is {own / size:.3f} times the file's {size / 1e6:.0f} MB"
    )
    print(hardware(options.device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("file", type=Path, nargs="?")
    source.add_argument("--random", type=int, metavar="LAYERS", help="of Qwen3-30B-A3B's shape, in Q4_K")
    parser.add_argument("--experts", type=int, default=128, help="of a random model")
    parser.add_argument("--vocabulary", type=int, default=151936, help="of a random model")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--prompt", type=int, default=64, help="tokens")
    parser.add_argument("--tokens", type=int, default=32, help="to generate")
    options = parser.parse_args()
    if options.file:
        measure(options.file, options)
        return
    from random_model import write_random_model

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "random.gguf")
        write_random_model(file, options.random, options.experts, options.vocabulary)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        measure(file, options)


if __name__ == "__main__":
    main()
