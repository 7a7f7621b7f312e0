"""Packed linear layers as diffusers and PEFT expect to find them."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from gatefuse._matmul import linear
from gatefuse._native import UnsupportedError
from gatefuse._options import Precision
from gatefuse._packed import Packed
from gatefuse.torch._modules import PackedLinear, holds_packed

# diffusers' methods that rewrite weights. Each would fail only after it has changed some layers.
_UNJOINABLE = "packed projections cannot be joined into one dense layer"
_REFUSED = {
    "fuse_lora": "a LoRA cannot be merged into packed weights; give it its scale with set_adapters",
    "fuse_qkv_projections": _UNJOINABLE,
    "fuse_projections": _UNJOINABLE,
}


class GGUFParameter(nn.Parameter):
    """FLUX's loader of LoRAs takes the shape of any weight at face value, unless its class has this name."""

    quant_shape: tuple[int, int]


class DiffusionLinear(PackedLinear):
    """Models cast inputs to the type of a layer's first floats, and PEFT its adapters to `compute_dtype`."""

    _like: torch.Tensor

    def __init__(self, weight: Packed, bias: Any, dtype: torch.dtype, precision: Precision) -> None:
        super().__init__(weight, bias, precision=precision)
        self.register_buffer("_like", self.weight.new_empty(0, dtype=dtype), persistent=False)

    @property
    def compute_dtype(self) -> torch.dtype:
        return self._like.dtype

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """A view of the parameter, which as a plain one survives offloading and tracing."""
        if (stored := self._parameters.get("weight")) is None:
            raise AttributeError("weight")
        if torch.compiler.is_compiling():
            return stored
        view = GGUFParameter(stored.detach(), requires_grad=False)
        view.quant_shape = self.out_features, self.in_features
        return view


def _refuse(method: str, *arguments: Any, **options: Any) -> NoReturn:
    raise NotImplementedError(f"{method}: {_REFUSED[method]}")


def _refuse_fusing(model: nn.Module) -> None:
    for module in model.modules():
        for method in _REFUSED:
            if hasattr(module, method) and holds_packed(module):
                setattr(module, method, partial(_refuse, method))


def pack_linears(model: nn.Module, weights: Mapping[str, Packed], *, precision: Precision = "fast") -> None:
    """Gives any model's linear layers the packed weights of the same names, such as "blocks.0.proj.weight".

    `weights` may be the tensors of `open_gguf`. Those that are no linear layer's weight are passed over. A
    layer keeps its bias, its type and its device. If one does not fit, nothing is changed.
    """
    layers = {}
    for name, dense in model.named_modules():
        key = f"{name}.weight"
        if not name or type(dense) is not nn.Linear or key not in weights:
            continue
        packed, shape = weights[key], [dense.out_features, dense.in_features]
        if list(packed.shape) != shape:
            raise ValueError(f"{key}: expected shape {shape}, got {list(packed.shape)}")
        try:
            linear(torch.empty(0, shape[1], device=getattr(packed.data, "device", "cpu")), packed)
        except UnsupportedError as error:
            raise UnsupportedError(str(error).replace("linear: w", key, 1)) from None
        layer = DiffusionLinear(packed, dense.bias, dense.weight.dtype, precision)
        layers[name] = layer if dense.weight.is_meta else layer.to(dense.weight.device)
    if weights and not layers:
        raise ValueError(
            f"expected the weights of the model's linear layers, got {next(iter(weights))!r:.200}"
        )
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    _refuse_fusing(model)
