"""Runs the linear layers of one input together, with all their LoRAs as one side product each."""

from functools import lru_cache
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


def _repeated(runs: tuple[tuple[float, int], ...], device: torch.device) -> torch.Tensor:
    values = [value for value, count in runs for _ in range(count)]
    return torch.tensor(values, dtype=torch.float32, device=device)


_remembered = lru_cache(1024)(_repeated)  # since a copy to a GPU waits for all that is queued


def _add_adapters(x: torch.Tensor, layers: list[tuple[Any, list[str], torch.Tensor]]) -> None:
    """PEFT passes over each result three times for each adapter. Here it is once for all of them."""
    every = [(layer, name) for layer, names, _ in layers for name in names]
    downs = torch.cat([layer.lora_A[name].weight for layer, name in every])
    runs = tuple((float(layer.scaling[name]), layer.lora_A[name].weight.shape[0]) for layer, name in every)
    # Autocast chooses the type of this product, but leaves those in place alone.
    inner, first, common = (x @ downs.to(x.dtype).T).to(x.dtype), 0, runs[0][0]
    if any(scale != common for scale, _ in runs):
        inner.mul_((_repeated if torch.compiler.is_compiling() else _remembered)(runs, x.device))
        common = 1
    for layer, names, result in layers:
        ups = torch.cat([layer.lora_B[name].weight for name in names], dim=1).to(x.dtype)
        result.addmm_(inner[:, first : first + ups.shape[1]], ups.T, alpha=common)
        first += ups.shape[1]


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
