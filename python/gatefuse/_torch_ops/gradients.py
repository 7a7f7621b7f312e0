"""The gradients of the operators that multiply by frozen weights, for their activations and routing weights.

A backward pass multiplies by the same packed weights, transposed. Nothing is decoded, and a layer of experts
keeps only its inputs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional

from gatefuse._call import Arguments
from gatefuse._moe_layer import BANKS
from gatefuse._options import Activation
from gatefuse._run import run
from gatefuse._torch_ops.eager import data_of, refuse_tangents, without_gradient

Gradients = dict[str, torch.Tensor]

_ARITHMETIC = ("precision", "batch_invariant")
_ROUTING = ("top_k", "normalize", "score", "bias", "groups", "top_groups", "scale")
_LEAST_SUM = 2.0**-14  # by which `route` divides


def _some(arguments: Arguments, *names: str) -> Arguments:
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


def _call(name: str, x: torch.Tensor, **arguments: Any) -> torch.Tensor:
    result: torch.Tensor = run(name, x, {"x": x, **arguments})
    return result


def _floats(value: Any) -> torch.Tensor:
    """An argument of floats, which a file gives as bytes."""
    return value if isinstance(value, torch.Tensor) else run("dequantize", data_of(value), {"w": value})


def _activate(activation: Activation | str | None, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    own: Any = activation if isinstance(activation, Activation) else Activation(activation or "swiglu")  # type: ignore[arg-type]
    match own.kind:
        case "swiglu":
            return functional.silu(gate) * up
        case "situ":
            capped = own.gate_cap * own.up_cap * torch.tanh(gate / own.gate_cap) * torch.tanh(up / own.up_cap)
            return torch.sigmoid(gate) * capped  # type: ignore[no-any-return]
        case "swiglu_clamped":
            gate = gate.clamp(max=own.limit)
            return gate * torch.sigmoid(own.alpha * gate) * (up.clamp(-own.limit, own.limit) + 1)
        case "geglu":
            return functional.gelu(gate, approximate="tanh") * up
        case "glu":
            return torch.sigmoid(gate) * up
    return gate * up


def _normalize(x: torch.Tensor, given: Arguments) -> torch.Tensor:
    weight = _floats(given["norm_weight"]).to(x.dtype)
    return functional.rms_norm(x, x.shape[-1:], weight, given.get("eps", 1e-6))


def _back_through_linear(given: Arguments, gradient: torch.Tensor, wanted: list[str]) -> Gradients:
    found = {"residual": gradient}
    if given.get("residual") is not None:
        gradient = gradient * given.get("residual_scale", 1.0)
    first = 0
    for number in ("", "2", "3", "4"):
        if (weights := given.get(f"w{number}")) is None:
            break
        own = gradient[:, first : first + data_of(weights).shape[0]]
        first += own.shape[1]
        if f"bias{number}" in wanted:
            found[f"bias{number}"] = own.sum(0)
        if "x" in wanted:
            scale = given.get(f"weight_scale{number}")
            part = _call("transposed_matmul", own, w=weights, weight_scale=scale, out_dtype=given["x_dtype"])
            found["x"] = found["x"] + part if "x" in found else part
    return found


def _back_through_expert_matmul(given: Arguments, gradient: torch.Tensor, wanted: list[str]) -> Gradients:
    slots = _call("transposed_matmul", gradient, **_some(given, "w", "ids", "weight_scale"))
    return {"x": slots if given["x_axes"] == 3 else slots.sum(1)}


def _back_through_experts(given: Arguments, gradient: torch.Tensor, wanted: list[str]) -> Gradients:
    x, weights, first = given["x"], given["weights"], given.get("first_expert", 0)
    ids = given["ids"] - first if first else given["ids"]
    dtype = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32  # a product may overflow float16

    def through(operator: str, rows: torch.Tensor, bank: str, **more: Any) -> torch.Tensor:
        scale = given.get(f"{bank}_scale")
        return _call(operator, rows, w=given[bank], ids=ids, weight_scale=scale, out_dtype=dtype, **more)

    arithmetic = _some(given, *_ARITHMETIC)
    pair = [
        through("expert_matmul", x, bank, bias=given.get(f"{bank}_bias"), **arithmetic) for bank in BANKS[:2]
    ]
    with torch.enable_grad():
        inner = _activate(given.get("activation"), *(half.requires_grad_() for half in pair))
    of_inner = through("transposed_matmul", gradient, "down")
    found = {}
    if "weights" in wanted:
        found["weights"] = (of_inner * inner).sum(2, dtype=torch.float32)
        if given.get("down_bias") is not None:
            of_biases = gradient.float() @ _floats(given["down_bias"]).float().T
            within = ids.clamp(0, of_biases.shape[1] - 1)
            found["weights"] += of_biases.gather(1, within.long()) * (within == ids)
    if "x" in wanted:
        of_gate, of_up = torch.autograd.grad(inner, pair, of_inner)
        slots = [through("transposed_matmul", of_gate, "gate"), through("transposed_matmul", of_up, "up")]
        # As in the forward pass, an empty slot's weight does not count, even if it is NaN.
        shares = weights.masked_fill((ids < 0) | (ids >= data_of(given["down"]).shape[0]), 0)
        half = run("combine", slots[0], {"slots": slots[0], "weights": shares, "out_dtype": torch.float32})
        both = {"slots": slots[1], "weights": shares, "shared": half, "out_dtype": x.dtype}
        found["x"] = run("combine", slots[1], both)
    return found


# What each backward pass needs of the arguments that change from call to call.
_BACKWARD = {
    "linear": (_back_through_linear, ()),
    "expert_matmul": (_back_through_expert_matmul, ("ids",)),
    "moe_experts": (_back_through_experts, ("x", "ids", "weights")),
}


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, name: str, compute: Callable[[], Any], given: Arguments, wanted: list[str], *_: Any
    ) -> Any:
        context.name_of_operator, context.wanted = name, wanted
        context.save_for_backward(*(given[key] for key in _BACKWARD[name][1]))
        context.given = given | {"x_dtype": given["x"].dtype, "x_axes": given["x"].dim()}
        context.given |= {"x": None, "ids": None, "weights": None}
        if given.get("residual") is not None:
            context.given["residual"] = True
        return compute()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        back, saved = _BACKWARD[context.name_of_operator]
        given = context.given | dict(zip(saved, context.saved_tensors, strict=True))
        found = back(given, gradient.contiguous(), context.wanted)
        return None, None, None, None, *(found[key] for key in context.wanted)


def _route(given: Arguments) -> tuple[torch.Tensor, torch.Tensor]:
    logits = given["logits"]
    ids = run("route", logits, given | {"logits": logits.detach()})[0]
    scores = logits.float().sigmoid() if given.get("score") == "sigmoid" else logits.float().softmax(1)
    weights = scores.gather(1, ids.long())
    if given.get("normalize", True):
        weights = weights / weights.sum(1, keepdim=True).clamp(min=_LEAST_SUM)
    return ids, weights if given.get("scale", 1) == 1 else weights * given["scale"]


def router_logits(given: Arguments) -> torch.Tensor:
    """From the arguments of `moe_layer`."""
    options = {"precision": "exact", "out_dtype": torch.float32, **_some(given, "batch_invariant")}
    return _call("linear", given["x"], w=given["router"], bias=given.get("router_bias"), **options)


def _shared_expert(x: torch.Tensor, given: Arguments) -> torch.Tensor:
    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        scale = given.get(f"{name}_scale")
        return _call("linear", rows, w=given[name], weight_scale=scale, **_some(given, *_ARITHMETIC))

    inner = _activate(given.get("activation"), project(x, "shared_gate"), project(x, "shared_up"))
    result = project(inner, "shared_down")
    if given.get("shared_router") is None:
        return result
    return result * _call("linear", x, w=_floats(given["shared_router"])[None], precision="exact").sigmoid()


def _layer(given: Arguments) -> torch.Tensor:
    is_block = given.get("norm_weight") is not None
    x = _normalize(given["x"], given) if is_block else given["x"]
    ids, weights = _route({"logits": router_logits(given | {"x": x}), **_some(given, *_ROUTING)})
    experts = _some(given, *BANKS, *_ARITHMETIC, "activation", "first_expert", "out_dtype")
    result = _call("moe_experts", x, ids=ids, weights=weights, **experts)
    dtype = result.dtype
    if given.get("shared_gate") is not None:
        result = result + _shared_expert(x, given)
    return (given["x"] + given.get("residual_scale", 1.0) * result if is_block else result).to(dtype)


_DIFFERENTIABLE = {
    "linear": {"x", "residual", "bias", "bias2", "bias3", "bias4"},
    "expert_matmul": {"x"},
    "moe_experts": {"x", "weights"},
    "moe_layer": {"x"},
    "route": {"logits"},
}


def with_gradient(name: str, compute: Callable[[], Any], given: Arguments, in_place: bool) -> Any:
    """Computes an operator's results, which fail in a backward pass if a gradient is not implemented."""
    tensors = {key: data for key, value in given.items() if isinstance(data := data_of(value), torch.Tensor)}
    wanted = [key for key, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled()]
    if not wanted or name not in _DIFFERENTIABLE:
        return without_gradient(name, compute, tensors.values(), in_place)
    if in_place or not _DIFFERENTIABLE[name].issuperset(wanted):
        lacking = "a result that is written in place" if in_place else min({*wanted} - _DIFFERENTIABLE[name])
        return without_gradient(name, compute, tensors.values(), in_place, lacking)
    refuse_tangents(name, tensors.values())
    if name == "route":
        return _route(given)
    if name == "moe_layer":
        return _layer(given)
    if given.get("norm_weight") is not None:
        normed = _normalize(given["x"], given)
        return run(name, normed, given | {"x": normed, "norm_weight": None})
    return _Product.apply(name, compute, given, wanted, *(tensors[key] for key in wanted))  # type: ignore[no-untyped-call]
