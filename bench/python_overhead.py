#!/usr/bin/env python3
"""Measures what a call from Python costs beyond the same call of gf_run.

The problems are tiny, so that the kernels hide nothing. The C call goes through ctypes, whose own cost is
measured and taken off, and has its output and workspace already. On a GPU, both sides only queue the work.
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch_timing import EXAMPLE, Call, hardware

import gatefuse
from gatefuse.torch import PackedExperts, PackedLinear

BATCH = 50  # few enough that a GPU's queue never fills
TYPES = {torch.float32: 0, torch.uint8: 12, torch.int32: 26}
TENSOR_WORDS = 10


def c_tensor(tensor: torch.Tensor) -> list[int]:
    """A dense gf_tensor as 64-bit words. Bytes are Q4_K."""
    shape = gatefuse.packed(tensor, "Q4_K").shape if tensor.dtype == torch.uint8 else tensor.shape
    words = [tensor.data_ptr(), TYPES[tensor.dtype] | len(shape) << 32, *shape]
    return words + [0] * (TENSOR_WORDS - len(words))


class Library:
    def __init__(self, path: str, device: str) -> None:
        self._library, self._device, self._name = ctypes.CDLL(path), ctypes.c_void_p(), device
        self._library.gf_last_error.restype = ctypes.c_char_p
        options = (ctypes.c_uint64 * 2)(16 | 1 << 32)  # one thread
        self._check(self._library.gf_device_open(device.encode(), options, ctypes.byref(self._device)))
        self._workspace = torch.empty(1 << 22, dtype=torch.uint8, device=device)

    def _check(self, status: int) -> None:
        if status != 0:
            raise SystemExit(self._library.gf_last_error().decode())

    def calls(self, kind: int, *tensors: torch.Tensor) -> dict[str, Call]:
        """The operator whose struct starts with these tensors, and a call that does nothing with it."""
        words = [word for tensor in tensors for word in c_tensor(tensor)]
        call = (ctypes.c_uint64 * (len(words) + 1))(8 * (len(words) + 1) | kind << 32, *words)
        execution = (ctypes.c_uint64 * 4)(32, 0, self._workspace.data_ptr(), len(self._workspace))
        self._check(self._library.gf_run(self._device, call, execution))
        return {
            "C": partial(self._library.gf_run, self._device, call, execution),
            "ctypes": partial(self._library.gf_version, self._device, call, execution),
        }


def microseconds(calls: Mapping[str, Call], device: str, rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(BATCH):
                call()
            times[name].append(1e6 * (time.perf_counter() - start) / BATCH)
            if device == "cuda":
                torch.cuda.synchronize()
    return {name: statistics.median(values) for name, values in times.items()}


def to_numpy(value: Any) -> Any:
    return (
        gatefuse.packed(value.data.numpy(), value.type)
        if isinstance(value, gatefuse.Packed)
        else value.numpy()
    )


def from_python(name: str, arguments: list[Any], module: Call, device: str) -> dict[str, Call]:
    flat = [
        part
        for value in arguments
        for part in ((value.data, 12) if isinstance(value, gatefuse.Packed) else [value])
    ]
    calls: dict[str, Call] = {
        "PyTorch": partial(getattr(gatefuse, name), *arguments),
        "module": module,
        "torch.ops": partial(getattr(torch.ops.gatefuse, name).default, *flat),
    }
    return (
        {"NumPy": partial(getattr(gatefuse, name), *map(to_numpy, arguments))} | calls
        if device == "cpu"
        else calls
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="the path of libgatefuse.so, built from the same source")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    device = options.device

    gatefuse.set_threads(1)
    library = Library(options.library, device)
    w, bank = (EXAMPLE["random_q4_k"](*shape, device=device) for shape in ((16, 256), (2, 256, 256)))
    x, shares = torch.randn(1, 256, device=device), torch.ones(1, 1, device=device)
    ids = torch.ones(1, 1, dtype=torch.int32, device=device)
    problems = (
        ("linear", 3, [x, w], partial(PackedLinear(w), x)),
        (
            "moe_experts",
            8,
            [x, bank, bank, bank, ids, shares],
            partial(PackedExperts(bank, bank, bank), x, ids, shares),
        ),
    )
    for name, kind, arguments, module in problems:
        expected = getattr(gatefuse, name)(*arguments)
        out = torch.zeros_like(expected)
        calls = library.calls(kind, *(value.data for value in arguments), out)
        if not torch.equal(out, expected):
            raise SystemExit(f"{name}: C and Python disagree")
        times = microseconds(calls | from_python(name, arguments, module, device), device, options.rounds)
        in_c = times.pop("C") - times.pop("ctypes")
        more = ", ".join(f"{route} +{value - in_c:.1f}" for route, value in times.items())
        print(f"{name}: C {in_c:.1f} µs; {more}")
    print(hardware(device))


if __name__ == "__main__":
    main()
