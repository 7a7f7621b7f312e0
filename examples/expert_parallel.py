"""Runs one MoE layer of a GGUF file with its experts spread over several processes.

    torchrun --nproc-per-node 2 examples/expert_parallel.py model.gguf --check

It takes NCCL and one GPU a rank where there are GPUs, and otherwise Gloo and the CPU.
"""

import argparse
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import gatefuse
from gatefuse.torch import ExpertParallelMoE, PackedMoE

TOLERANCE = 4e-2  # of fast precision


def join_ranks(kind: str, seconds: float) -> torch.device:
    """If a rank dies or stalls, the others fail within the time-out."""
    timeout = timedelta(seconds=seconds)
    if kind == "cpu":
        gatefuse.set_threads(max(1, (os.cpu_count() or 1) // int(os.environ["LOCAL_WORLD_SIZE"])))
        dist.init_process_group("gloo", timeout=timeout)
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", timeout=timeout, device_id=device)
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--layer", type=int, help="default: the first that has experts")
    parser.add_argument("--tokens", type=int, default=64, help="of each rank")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if "cuda:0" in gatefuse.devices() else "cpu"
    )
    parser.add_argument("--timeout", type=float, default=60, help="seconds")
    parser.add_argument("--check", action="store_true", help="also run the whole layer in each process")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")

    device = join_ranks(options.device, options.timeout)
    number = options.layer
    if number is None:
        number = min(gatefuse.open_gguf(options.file).moe_layers, default=0)
    layer = ExpertParallelMoE.from_gguf(options.file, number, device)
    torch.manual_seed(dist.get_rank())
    x = torch.randn(options.tokens, layer.hidden_size, device=device)

    layer(x).cpu()  # the first call also connects the ranks
    start = time.perf_counter()
    result = layer(x).cpu()
    report = f"rank {dist.get_rank()}: experts {layer.experts[0]} to {layer.experts[-1]}"
    report += f", {options.tokens} tokens in {1e3 * (time.perf_counter() - start):.2f} ms"
    if options.check:
        expected = PackedMoE.from_gguf(options.file, number, device)(x).cpu()
        error = float((result - expected).norm() / expected.norm())
        report += f", {error:.1e} from the result of one process"
        if not error <= TOLERANCE:
            raise SystemExit(report)
    print(report + "\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
