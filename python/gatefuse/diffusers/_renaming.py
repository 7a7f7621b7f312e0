"""Gives a checkpoint diffusers' names, by diffusers' own converters, without decoding or copying it.

The converters rename, cut and join whole rows. So each quantized matrix goes through them as a column of its
rows' numbers, and the numbers that come out say where the bytes lie.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise

import torch

from gatefuse._native import UnsupportedError
from gatefuse._packed import Packed

Checkpoint = dict[str, torch.Tensor | Packed]

_ROW_BITS = 32


def _rows_named(name: str, numbers: torch.Tensor, matrices: list[Packed]) -> Packed:
    if numbers.dim() != 2 or numbers.shape[1] != 1:
        raise UnsupportedError(f"{name}: diffusers rearranges its columns, which packed weights do not allow")
    numbers = numbers[:, 0]
    starts = [0, *(torch.nonzero(numbers.diff() != 1)[:, 0] + 1).tolist(), len(numbers)]
    runs = []
    for start, end in pairwise(starts):
        index, first = divmod(int(numbers[start]), 1 << _ROW_BITS)
        runs.append(matrices[index][first : first + end - start])
    if len({(run.type, run.shape[1]) for run in runs}) != 1:
        raise UnsupportedError(f"{name}: diffusers joins matrices of different formats")
    return runs[0] if len(runs) == 1 else Packed(torch.cat([run.data for run in runs]), runs[0].type)


def renamed(
    checkpoint: Checkpoint, convert: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]
) -> Checkpoint:
    """All packed tensors are matrices, and all others floats."""
    matrices: list[Packed] = []
    stand_ins = {}
    for name, value in checkpoint.items():
        if isinstance(value, Packed):
            stand_ins[name] = (len(matrices) << _ROW_BITS) + torch.arange(value.shape[0])[:, None]
            matrices.append(value)
        else:
            stand_ins[name] = value
    return {
        name: value if value.is_floating_point() else _rows_named(name, value, matrices)
        for name, value in convert(stand_ins).items()
    }
