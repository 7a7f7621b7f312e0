"""An MoE layer whose experts are spread over the ranks of a process group."""

from typing import Any

import torch
import torch.distributed as dist

from gatefuse import _native
from gatefuse._gguf import Path, open_file
from gatefuse._matmul import gather_rows
from gatefuse._moe import combine
from gatefuse._moe_layer import BANKS, SCALES, read_layer
from gatefuse._options import Device, Precision
from gatefuse._torch_ops.eager import execute, without_gradient
from gatefuse.torch._modules import PackedModule, as_floats, as_rows, mapped, usable

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_ROW_ALIGNMENT = 16  # which the fastest kernels want


class ExpertParallelMoE(PackedModule):
    """An MoE layer of which each rank holds a range of the experts, `experts`. Make it with `from_gguf`.

    All ranks call it together, each with tokens of its own, [..., H], in any number from 0 and of one type.
    A token travels once to each other rank that holds any of its experts, and one weighted sum comes back.
    If a rank dies or stalls, the others fail within the process group's time-out.
    """

    experts: range
    hidden_size: int
    _group: Any
    _ranks: int
    _rank: int
    _total: int

    @classmethod
    def from_gguf(
        cls,
        path: Path,
        layer: int = 0,
        device: Device = "cpu",
        *,
        group: "dist.ProcessGroup | None" = None,
        precision: Precision = "fast",
        batch_invariant: bool = False,
    ) -> "ExpertParallelMoE":
        """Reads the router, any shared expert and this rank's experts. `group` defaults to all ranks."""
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        if rank < 0:
            raise ValueError("group: expected one that this process belongs to")
        arguments = read_layer(open_file(path), layer, mapped)[0]
        total, hidden_size = arguments["router"].shape
        if ranks > total:
            raise ValueError(f"group: expected at most one rank for each of the {total} experts, got {ranks}")
        # Expert e belongs to rank e * ranks // total.
        first, end = (-(-place * total // ranks) for place in (rank, rank + 1))
        for name in BANKS:
            if bank := arguments[name]:
                arguments[name] = (as_floats(bank) if name in SCALES else bank)[first:end]
        module = cls(
            {**arguments, "first_expert": first, "precision": precision, "batch_invariant": batch_invariant}
        )
        module.experts, module.hidden_size, module._total = range(first, end), hidden_size, total
        module._group, module._rank, module._ranks = group, rank, ranks
        return module.to(usable(device))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = as_rows(x)
        result: torch.Tensor = without_gradient("ExpertParallelMoE", lambda: self._layer(rows), [x], False)
        return result.view(x.shape)

    def _layer(self, x: torch.Tensor) -> torch.Tensor:
        slots = (len(x), self._options["top_k"])
        ids, weights = x.new_empty(slots, dtype=torch.int32), x.new_empty(slots, dtype=torch.float32)
        # One fused call routes the tokens, and runs the shared expert and this rank's own.
        own = self._run("moe_layer", x, chosen_ids=ids, chosen_weights=weights, out_dtype=torch.float32)

        owners = ids.long() * self._ranks // self._total
        wanted = x.new_zeros((len(x), self._ranks), dtype=torch.bool).scatter_(1, owners, True)
        wanted[:, self._rank] = False
        sent, received = self._agree_on_counts(wanted.sum(0), x.dtype)
        destinations, tokens = wanted.T.nonzero(as_tuple=True)

        guests = self._exchange(_join([x[tokens], ids[tokens], weights[tokens]]), sent, received)
        guest_x, guest_ids, guest_weights = _split(guests, [x, ids, weights])
        # A part of a sum could overflow f16 where the whole does not.
        sum_type = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32
        sums = self._run("moe_experts", guest_x, ids=guest_ids, weights=guest_weights, out_dtype=sum_type)
        answers = self._exchange(sums, received, sent)

        # Each token's answers are added in the order of the ranks. The row -1 reads as zeros.
        rows = torch.full_like(wanted, -1, dtype=torch.int64)
        rows[tokens, destinations] = torch.arange(len(tokens), device=x.device)
        rows = rows.topk(min(slots[1], self._ranks), dim=1).values
        parts = gather_rows(answers, rows.flatten(), out_dtype=sum_type).view(*rows.shape, x.shape[1])
        return combine(parts, torch.ones_like(rows, dtype=torch.float32), shared=own, out_dtype=x.dtype)

    def _run(self, name: str, x: torch.Tensor, **more: Any) -> torch.Tensor:
        arguments = {**self._arguments(), **more, "x": x}
        result: torch.Tensor = execute(_native.Call(name, arguments), x, arguments)
        return result

    def _agree_on_counts(self, counts: torch.Tensor, dtype: torch.dtype) -> tuple[list[int], list[int]]:
        """How many tokens go to and come from each rank. Rows of unlike sizes would abort a collective."""
        outgoing = torch.stack([counts, torch.full_like(counts, _DTYPES.index(dtype))], dim=1)
        incoming = self._exchange(outgoing, [1] * self._ranks, [1] * self._ranks)
        sent, _, received, types = torch.cat([outgoing, incoming], dim=1).T.tolist()
        if len(set(types)) > 1:
            found = [_DTYPES[index] for index in types]
            raise ValueError(f"ExpertParallelMoE: x: expected one type on all ranks, got {found}")
        return sent, received

    def _exchange(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        arrived = rows.new_empty((sum(received), rows.shape[1]))
        try:
            dist.all_to_all_single(arrived, rows, received, sent, group=self._group)
        except RuntimeError as error:
            raise RuntimeError(
                f"ExpertParallelMoE: rank {self._rank} of {self._ranks} lost another rank: {error}"
            ) from error
        return arrived


def _spans(parts: list[torch.Tensor]) -> tuple[list[slice], int]:
    spans, width = [], 0
    for part in parts:
        size = part.shape[1] * part.element_size()
        spans.append(slice(width, width + size))
        width += -(-size // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    return spans, width


def _split(rows: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
    return [rows[:, span].view(part.dtype) for span, part in zip(_spans(like)[0], like, strict=True)]


def _join(parts: list[torch.Tensor]) -> torch.Tensor:
    """Rows of bytes that hold all parts, so that one collective carries them."""
    rows = parts[0].new_zeros((len(parts[0]), _spans(parts)[1]), dtype=torch.uint8)
    for place, part in zip(_split(rows, parts), parts, strict=True):
        place.copy_(part)
    return rows
