"""Sends a call on tensors straight to the kernels, or through its custom op if PyTorch must see it."""

from typing import Any

import torch
from torch.compiler import is_compiling

from gatefuse import _native
from gatefuse._array import dtype_name
from gatefuse._call import Arguments, runners
from gatefuse._options import Activation
from gatefuse._packed import Packed
from gatefuse._torch_ops import custom_ops  # noqa: F401 (importing it registers the ops)
from gatefuse._torch_ops.eager import DTYPES, execute, is_observed
from gatefuse._torch_ops.gradients import with_gradient
from gatefuse._torch_ops.schemas import ARGUMENT_NAMES


def _op_arguments(name: str, arguments: Arguments) -> Arguments:
    names = ARGUMENT_NAMES[name]
    given: Arguments = {}
    for key in names:
        value = arguments.get(key)
        if f"{key}_type" in names:
            value = (value.data, value._number) if isinstance(value, Packed) else value
            given[key], given[f"{key}_type"] = value if isinstance(value, tuple) else (value, None)
        elif isinstance(value, Activation):
            given[key] = value.kind
            given["constants"] = [value.gate_cap, value.up_cap, value.limit, value.alpha]
        elif key in arguments:
            given[key] = value
    if arguments.get("out") is not None:
        given["out_dtype"] = arguments["out"].dtype
    elif given.get("out_dtype") is not None and not isinstance(given["out_dtype"], torch.dtype):
        given["out_dtype"] = DTYPES[dtype_name(given["out_dtype"])]
    return given


def _run_op(name: str, first: torch.Tensor, arguments: Arguments) -> Any:
    device, out = arguments.get("device"), arguments.get("out")
    if device is not None and str(device) not in (first.device.type, str(first.device)):
        raise ValueError(f"{name}: device: expected {first.device} while PyTorch traces, got '{device}'")
    gives_nothing = name == "residual_norm" and not arguments.get("norm", True)
    if name == "residual_norm" and arguments.get("y") is None and not gives_nothing:
        name = "norm"
    result = getattr(torch.ops.gatefuse, name).default(**_op_arguments(name, arguments))
    if gives_nothing:
        return None
    if out is not None and out.shape != result.shape:
        raise ValueError(f"{name}: out: expected shape {list(result.shape)}, got {list(out.shape)}")
    return result if out is None else out.copy_(result)


def run(name: str, first: torch.Tensor, arguments: Arguments) -> Any:
    # The dispatcher costs a Python op more than the rest of the call.
    if is_compiling() or is_observed(first):
        return _run_op(name, first, arguments)
    call = _native.Call(name, arguments)
    if not (call.requires_gradient and torch.is_grad_enabled()):
        return execute(call, first, arguments)
    return with_gradient(name, lambda: execute(call, first, arguments), arguments, bool(call.written))


runners[torch.Tensor] = run
