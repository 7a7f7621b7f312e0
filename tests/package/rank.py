"""One rank of test_parallel.py: rank.py FOLDER RANK RANKS SCENARIO"""

import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import gatefuse
from gatefuse.torch import ExpertParallelMoE, PackedMoE

folder, rank, ranks, scenario = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=ranks)
torch.manual_seed(rank)
torch.set_num_threads(1)
gatefuse.set_threads(1)

if scenario == "compare":
    for path in sorted(folder.glob("*.gguf")):
        layer, whole = (kind.from_gguf(path, 1, precision="exact") for kind in (ExpertParallelMoE, PackedMoE))
        assert torch.equal(layer.down, whole.down[layer.experts.start : layer.experts.stop])
        for shape, dtype, tolerance in (
            ((33 + rank, 256), torch.float32, 1e-5),
            ((rank, 1, 256), torch.float16, 2e-3),
            ((0, 256), torch.float32, 0),
            ((5, 256), torch.bfloat16, 1e-2),
        ):
            x = torch.randn(shape).to(dtype)
            result, expected = layer(x), whole(x).float()
            assert (result.shape, result.dtype) == (x.shape, dtype)
            assert ((result - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()
            assert torch.equal(layer(x), result)
    with pytest.raises(ValueError, match="x: expected one type on all ranks"):
        layer(torch.ones(2, 256, dtype=torch.float16 if rank == 0 else torch.float32))
    with pytest.raises(NotImplementedError, match="no gradient"):
        layer(torch.ones(2, 256, requires_grad=True)).sum().backward()
    print(*layer.experts)
    dist.destroy_process_group()
else:
    dist.barrier()  # so that a slow start does not count against the time-out
    group = dist.new_group(timeout=timedelta(seconds=5))
    layer = ExpertParallelMoE.from_gguf(folder / "qwen3moe.gguf", group=group)
    layer(torch.randn(4, 256))
    if rank == ranks - 1:
        os.kill(os.getpid(), getattr(signal, scenario))
    layer(torch.randn(4, 256))
