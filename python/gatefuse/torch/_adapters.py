"""Refuses an adapter that does not fit a model, of which PEFT and transformers would load a part."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from gatefuse._native import UnsupportedError
from gatefuse.torch._modules import PackedEmbedding, PackedLinear, PackedModule


def _refusal(names: Collection[str]) -> UnsupportedError:
    return UnsupportedError(
        f"the model has no place for the adapter's tensor {min(names)!r:.200}: packed experts, shared "
        "experts and routers take no adapter, and any other such tensor is another model's"
    )


def _check_state(model: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """PEFT loads by `load_state_dict`, which calls this before it copies any tensor."""
    if getattr(model, "peft_config", None):
        names = {name.removeprefix(prefix) for name in state if name.startswith(prefix)}
        if unused := names - model.state_dict().keys():
            raise _refusal(unused)
    for name, module in model.named_modules():
        if isinstance(module, PackedModule):
            module.check_state(state, f"{prefix}{name}.")


def _load_adapter(
    model: Any, peft_model_id: Any = None, adapter_name: str | None = None, *arguments: Any, **options: Any
) -> Any:
    """transformers loads in a way of its own: it tells only afterwards what did not fit."""
    name = adapter_name or "default"
    is_new = name not in getattr(model, "peft_config", {})
    packed: dict[str, tuple[Any, Any]] = {
        path: (module, module.weight)
        for path, module in model.named_modules()
        if isinstance(module, PackedLinear | PackedEmbedding)
    }
    try:
        report = type(model).load_adapter(model, peft_model_id, adapter_name, *arguments, **options)
        if report.unexpected_keys:
            raise _refusal(report.unexpected_keys)
        # With one byte for each value, the floats of a dense model fit, and are cast.
        for path, (module, weight) in packed.items():
            if module.weight is not weight and not torch.equal(module.weight, weight):
                raise ValueError(f"{path}.weight: expected packed bytes, got the adapter's own weights")
    except Exception:
        for module, weight in packed.values():
            module.weight = weight
        if is_new and name in getattr(model, "peft_config", {}):
            model.delete_adapter(name)
        raise
    return report


def refuse_unused_tensors(model: Any) -> None:
    model.register_load_state_dict_pre_hook(_check_state)
    model.load_adapter = partial(_load_adapter, model)
