"""Runs an operator on real tensors, and refuses gradients."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from gatefuse import _native
from gatefuse._call import Arguments, returned
from gatefuse._packed import Packed

DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "int32")}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_observed(first: torch.Tensor) -> bool:
    """Whether anything in PyTorch traces or transforms a call on this tensor."""
    return (
        type(first) not in _PLAIN
        or first.is_meta
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def execute(call: _native.Call, first: torch.Tensor, arguments: Arguments) -> Any:
    results = []
    for shape, dtype in call.results:
        # Of all ways to give a shape, PyTorch parses separate sizes fastest.
        results.append(first.new_empty(*shape, dtype=DTYPES[dtype]))
    call.run(results)
    for name in call.written:
        # Autograd then notices if it had saved the old values for another operator's gradient.
        if isinstance(data := data_of(arguments[name]), torch.Tensor):
            torch.autograd.graph.increment_version(data)
    return returned(results, arguments)


def data_of(value: object) -> Any:
    return value.data if isinstance(value, Packed) else value[0] if type(value) is tuple else value


def _tensors(values: Iterable[object]) -> list[torch.Tensor]:
    return [data for data in map(data_of, values) if isinstance(data, torch.Tensor)]


def _no_gradient(name: str, lacking: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"gatefuse.{name} has no gradient{lacking and f' for {lacking}'}; "
        "call it under torch.no_grad(), or on detached tensors"
    )


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, error: Exception, compute: Callable[[], Any], *inputs: torch.Tensor) -> Any:
        context.error = error
        return compute()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        raise context.error


def refuse_tangents(name: str, values: Iterable[object]) -> None:
    if forward_ad._current_level >= 0:
        duals = map(forward_ad.unpack_dual, _tensors(values))
        if any(dual.tangent is not None for dual in duals):
            raise _no_gradient(name, "the forward mode")


def without_gradient(
    name: str, compute: Callable[[], Any], values: Collection[object], in_place: bool, lacking: str = ""
) -> Any:
    """Computes results that fail in a backward pass. A call that could not be marked so fails at once."""
    refuse_tangents(name, values)
    tracked = torch.is_grad_enabled() and [tensor for tensor in _tensors(values) if tensor.requires_grad]
    if not tracked:
        return compute()
    if in_place:
        raise _no_gradient(name, lacking)
    return _NoGradient.apply(_no_gradient(name, lacking), compute, *tracked)  # type: ignore[no-untyped-call]
