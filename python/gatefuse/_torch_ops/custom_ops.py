"""Registers the operators as the custom ops of torch.ops.gatefuse."""

import re
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from gatefuse import _native
from gatefuse._call import Arguments
from gatefuse._options import Activation
from gatefuse._torch_ops.eager import execute, is_observed
from gatefuse._torch_ops.gradients import with_gradient
from gatefuse._torch_ops.schemas import ARGUMENT_NAMES, RESULTS, SCHEMAS, WRITTEN_NAMES

_LIBRARY = torch.library.Library("gatefuse", "DEF")  # type: ignore[no-untyped-call]

_VLLM_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu"}
_VLLM_NAMES = {"gate": "w1", "up": "w1", "down": "w2", "ids": "topk_ids", "weights": "topk_weights"}


def _run_fused_moe(given: Arguments) -> Any:
    merged, activation = given["w1"], given.get("activation", "silu")
    if merged.dim() != 3 or merged.shape[1] % 2 != 0:
        raise ValueError(f"fused_moe: w1: expected shape [E, 2 * ffn, row bytes], got {list(merged.shape)}")
    ffn = merged.shape[1] // 2
    arguments = {
        "x": given["x"],
        "gate": (merged[:, :ffn], given["qweight_type"]),
        "up": (merged[:, ffn:], given["qweight_type"]),
        "down": (given["w2"], given["qweight_type2"]),
        "ids": given["topk_ids"],
        "weights": given["topk_weights"],
        "activation": _VLLM_ACTIVATIONS.get(activation, activation),
    }
    try:
        call = _native.Call("moe_experts", arguments)
    except ValueError as error:
        message = re.sub(
            r"^moe_experts: (\w+)",
            lambda named: f"fused_moe: {_VLLM_NAMES.get(named[1], named[1])}",
            str(error),
        )
        raise type(error)(message) from None
    return execute(call, given["x"], arguments)


def _with_constants(kind: Any, constants: list[float]) -> Activation:
    if len(constants) != 4:
        raise ValueError(f"constants: expected gate_cap, up_cap, limit and alpha, got {constants}")
    return Activation(
        kind, gate_cap=constants[0], up_cap=constants[1], limit=constants[2], alpha=constants[3]
    )


def _write_through_copies(mode: Any, op: Any, types: Any, arguments: Any, options: Any) -> Any:
    """Inductor 2.11 gives an op the wrong view to write if its offset is symbolic, so that gets a copy."""
    name = op.name().removeprefix("gatefuse::")
    given = dict(zip(ARGUMENT_NAMES[name], arguments, strict=False))
    views = {key: given[key] for key in WRITTEN_NAMES[name] if given.get(key) is not None}
    views = {key: view for key, view in views.items() if isinstance(view.storage_offset(), torch.SymInt)}
    if not views:
        return mode.__torch_dispatch__(op, types, arguments, options)
    with mode:
        copies = {key: view.clone() for key, view in views.items()}
    result = mode.__torch_dispatch__(op, types, tuple((given | copies).values()), options)
    with mode:
        for key, view in views.items():
            view.copy_(copies[key])
    return result


def _register(name: str, schema: str) -> None:
    _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
    op = getattr(torch.ops.gatefuse, name).default
    names = ARGUMENT_NAMES[name]
    packed = [(weights, f"{weights}_type") for weights in names if f"{weights}_type" in names]
    activation = "kind" if "kind" in names else "activation"
    operator = "residual_norm" if name == "norm" else name
    in_place = bool(WRITTEN_NAMES[name])

    def by_name(*arguments: Any, **given: Any) -> Arguments:
        given.update(zip(names, arguments, strict=False))
        for weights, number in packed:
            if given.get(weights) is not None:
                given[weights] = given[weights], given.get(number)
        if given.get("constants") is not None:
            given[activation] = _with_constants(given.get(activation, "swiglu"), given["constants"])
        return given

    def run(*arguments: Any, **options: Any) -> Any:
        given = by_name(*arguments, **options)
        if name == "fused_moe":
            return _run_fused_moe(given)
        result = execute(_native.Call(operator, given), arguments[0], given)
        return RESULTS[name](given) if result is None else result

    def shapes(*arguments: Any, **given: Any) -> Any:
        return RESULTS[name]({**given, **dict(zip(names, arguments, strict=False))})

    def differentiate(*arguments: Any, **given: Any) -> Any:
        def compute() -> Any:
            if not is_observed(arguments[0]):
                return run(*arguments, **given)  # a second dispatch would end there too
            with torch._C._AutoDispatchBelowAutograd():
                return op(*arguments, **given)

        return with_gradient(operator, compute, by_name(*arguments, **given), in_place)

    for kernel, key in ((run, "CompositeExplicitAutograd"), (differentiate, "Autograd")):
        _LIBRARY.impl(name, kernel, key)  # type: ignore[no-untyped-call]
    torch.library.register_fake(op, shapes, lib=_LIBRARY)
    if in_place:
        torch.library.register_torch_dispatch(op, FunctionalTensorMode, _write_through_copies, lib=_LIBRARY)


for _name, _schema in SCHEMAS.items():
    _register(_name, _schema)


def fused_moe(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    qweight_type: int,
    qweight_type2: int,
    activation: str = "silu",
) -> torch.Tensor:
    """`moe_experts` with the arguments of vLLM's GGUF op.

    `w1` is uint8 [E, 2 * ffn, row bytes], each expert's gate rows and then its up rows. `w2` is uint8
    [E, H, row bytes]. The types are GGUF's numbers. `activation` is "silu", "gelu" or "gelu_tanh", which both
    take the tanh form, or one of gatefuse's own names.
    """
    result: torch.Tensor = torch.ops.gatefuse.fused_moe(
        x, w1, w2, topk_weights, topk_ids, int(qweight_type), int(qweight_type2), activation
    )
    return result
