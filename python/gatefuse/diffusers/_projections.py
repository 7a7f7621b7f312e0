"""Runs the linear layers of one input together, with all their LoRAs as one side product each."""

from typing import Any

import torch
from torch import nn

from gatefuse._torch_ops.dispatch import run
from gatefuse.diffusers._linear import DiffusionLinear


def is_untouched(module: nn.Module) -> bool:
    """Whether it may be bypassed. Offloading replaces a module's `forward`, or hooks into it."""
    return not ("forward" in module.__dict__ or module._forward_hooks or module._forward_pre_hooks)


def _plain_adapters(layer: Any) -> list[str] | None:
    """The LoRAs that PEFT's layer would add, or None if it would do anything else."""
    if not hasattr(layer, "lora_variant") or not is_untouched(layer):
        return None
    names = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.lora_A]
    for name in names:
        drops = layer.training and not isinstance(layer.lora_dropout[name], nn.Identity)
        if (
            drops
            or name in layer.lora_variant
            or layer.lora_bias[name]
            or not is_untouched(layer.lora_A[name])
        ):
            return None
    return names


def _add_adapters(x: torch.Tensor, layers: list[tuple[Any, list[str], torch.Tensor]]) -> None:
    """PEFT passes over each result three times for each adapter. Here it is once for all of them."""
    downs = torch.cat([layer.lora_A[name].weight for layer, names, _ in layers for name in names])
    inner, first = x @ downs.to(x.dtype).T, 0
    for layer, names, result in layers:
        ups, scales = (
            [layer.lora_B[name].weight for name in names],
            [float(layer.scaling[name]) for name in names],
        )
        joined = torch.cat(torch._foreach_mul(ups, scales), dim=1).to(x.dtype)
        result.addmm_(inner[:, first : first + joined.shape[1]], joined.T)
        first += joined.shape[1]


def project(x: torch.Tensor, *layers: Any) -> list[torch.Tensor]:
    """Each layer's result for x [T, K], without gradients."""
    bases = [getattr(layer, "base_layer", layer) for layer in layers]
    adapters = [
        [] if base is layer else _plain_adapters(layer) for base, layer in zip(bases, layers, strict=True)
    ]
    is_packed = all(type(base) is DiffusionLinear and is_untouched(base) for base in bases)
    if not is_packed or any(names is None for names in adapters):
        return [layer(x) for layer in layers]
    arguments = {"x": x, "precision": bases[0]._options["precision"]}
    for number, base in zip(("", "2", "3"), bases, strict=False):
        own = base._arguments()
        arguments[f"w{number}"], arguments[f"bias{number}"] = own["weight"], own.get("bias")
    results = list(run("linear", x, arguments).split([base.out_features for base in bases], dim=1))
    if adapted := [
        (layer, names, result)
        for layer, names, result in zip(layers, adapters, results, strict=True)
        if names
    ]:
        _add_adapters(x, adapted)
    return results
