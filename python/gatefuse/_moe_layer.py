"""The whole MoE layer."""

# mypy: no-warn-return-any

import operator
from collections.abc import Callable
from typing import Any

from gatefuse import _native
from gatefuse._call import Arguments
from gatefuse._devices import open_device, to_device
from gatefuse._gguf import Path, open_file, read_only
from gatefuse._options import (
    Activation,
    ActivationKind,
    AnyArray,
    Device,
    DType,
    Precision,
    Routing,
    SameArray,
)
from gatefuse._packed import Packed
from gatefuse._run import run

SCALES = ("gate_scale", "up_scale", "down_scale")
SHARED_SCALES = tuple(f"shared_{name}" for name in SCALES)
BANKS = ("gate", "up", "down", "gate_bias", "up_bias", "down_bias", *SCALES)
SHARED = ("shared_gate", "shared_up", "shared_down")
ARRAYS = ("router", "router_bias", "bias", *BANKS, *SHARED, "shared_router", *SHARED_SCALES)


def read_layer(
    file: _native.File, layer: int, wrap: Callable[[_native.View, int], Packed]
) -> tuple[Arguments, Arguments]:
    """A layer's own arguments to the operator moe_layer, and those that make it a block."""
    if not hasattr(layer, "__index__") or not -(2**31) <= layer < 2**31:
        raise ValueError(f"layer: expected a layer's number, got {layer!r}")
    found = file.moe_layer(operator.index(layer))
    for name in (*ARRAYS, "norm_weight"):
        found[name] = found[name] and wrap(*found[name])
    kind, gate_cap, up_cap, limit, alpha = found["activation"]
    found["activation"] = Activation(kind, gate_cap=gate_cap, up_cap=up_cap, limit=limit, alpha=alpha)
    return found, {name: found.pop(name) for name in ("norm_weight", "eps", "residual_scale")}


class MoE:
    """A whole MoE layer in one fused call: the router, `route`, `moe_experts` and the shared expert.

    It borrows its weights. `router` is [E, H], and `router_bias` is added to its logits. `shared` is the
    gate, up and down of a dense expert, whose weight is `sigmoid(shared_router @ x)`, or 1. With `device`,
    host weights are copied there once, and host inputs on each call. Other options are as in `moe_experts`.
    """

    block_options: dict[str, Any]
    """After `from_gguf`, the file's own arguments for `block`: `layer.block(x, **layer.block_options)`."""

    def __init__(
        self,
        router: Packed | AnyArray,
        gate: Packed | AnyArray,
        up: Packed | AnyArray,
        down: Packed | AnyArray,
        routing: Routing = Routing(8),  # noqa: B008 (it is frozen)
        *,
        router_bias: AnyArray | None = None,
        shared: tuple[Packed | AnyArray, Packed | AnyArray, Packed | AnyArray] | None = None,
        shared_router: AnyArray | None = None,
        activation: ActivationKind | Activation = "swiglu",
        first_expert: int = 0,
        gate_bias: AnyArray | None = None,
        up_bias: AnyArray | None = None,
        down_bias: AnyArray | None = None,
        gate_scale: AnyArray | None = None,
        up_scale: AnyArray | None = None,
        down_scale: AnyArray | None = None,
        shared_gate_scale: AnyArray | None = None,
        shared_up_scale: AnyArray | None = None,
        shared_down_scale: AnyArray | None = None,
        precision: Precision = "fast",
        batch_invariant: bool = False,
        device: Device | None = None,
    ) -> None:
        arguments = dict(locals())
        if not isinstance(routing, Routing):
            raise ValueError(f"MoE: routing: expected a gatefuse.Routing, got {type(routing).__name__}")
        if shared is not None and not (isinstance(shared, tuple | list) and len(shared) == len(SHARED)):
            raise ValueError(f"MoE: shared: expected (gate, up, down), got {type(shared).__name__}")
        for name in ("self", "routing", "shared"):
            del arguments[name]
        self._set_up({**arguments, **vars(routing), **dict(zip(SHARED, shared or (), strict=False))}, {})

    def _set_up(self, arguments: Arguments, block_options: Arguments) -> None:
        self._arguments = {name: value for name, value in arguments.items() if value is not None}
        self.block_options = block_options
        if "device" not in self._arguments:
            return
        device = self._arguments["device"] = open_device(arguments["device"])
        if device in ("cpu", "reference"):
            return
        for group in (self._arguments, block_options):
            for name in group.keys() & {*ARRAYS, "norm_weight"}:
                data = group[name].data if isinstance(group[name], Packed) else group[name]
                if _native.describe(data, "MoE", name)[2] != device:
                    group[name] = to_device(group[name], device)

    @classmethod
    def from_gguf(
        cls,
        path: Path,
        layer: int = 0,
        device: Device = "cpu",
        *,
        precision: Precision = "fast",
        batch_invariant: bool = False,
    ) -> "MoE":
        """A layer with its file's routing and activation. The CPU uses the weights as they are mapped."""
        arguments, block_options = read_layer(open_file(path), layer, read_only)
        arguments.update(device=device, precision=precision, batch_invariant=batch_invariant)
        return cls._of(arguments, block_options)

    @classmethod
    def _of(cls, arguments: Arguments, block_options: Arguments | None = None) -> "MoE":
        layer = cls.__new__(cls)
        layer._set_up(arguments, block_options or {})
        return layer

    def __call__(
        self,
        x: SameArray,
        *,
        out: SameArray | None = None,
        out_dtype: DType | None = None,
        **options: Any,
    ) -> SameArray:
        """The layer's result for x [T, H]. `precision`, `batch_invariant` and `device` override its own."""
        return self._run(x, {"out": out, "out_dtype": out_dtype}, options)

    def block(
        self,
        x: SameArray,
        norm_weight: AnyArray,
        eps: float = 1e-6,
        residual_scale: float = 1.0,
        **options: Any,
    ) -> SameArray:
        """`x += residual_scale * layer(rms(x) * norm_weight)`, in place. It gives `x`."""
        if norm_weight is None:
            raise ValueError("block: norm_weight: expected an array, got None")
        block = {"out": x, "norm_weight": norm_weight, "eps": eps, "residual_scale": residual_scale}
        return self._run(x, block, options)

    def _run(self, x: AnyArray, arguments: Arguments, options: Arguments) -> AnyArray:
        for name in options:
            if name not in ("precision", "batch_invariant", "device"):
                raise TypeError(f"MoE got an unexpected keyword argument {name!r}")
        return run("moe_layer", x, {**self._arguments, **arguments, **options, "x": x})
