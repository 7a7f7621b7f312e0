"""Keeps PEFT's tuners from taking packed bytes for values.

A tuner computes with the `weight` of any `nn.Linear` and overwrites it, and offers the layer no say in that.
But PyTorch tells when one module takes in another, so the checks are put on each tuner and each of its layers
at that moment. PEFT itself is neither imported nor changed.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from torch import nn

from gatefuse._native import UnsupportedError
from gatefuse.torch._modules import PackedEmbedding, PackedLinear, PackedModule, holds_packed

# These only call the layer that they adapt. The others take values or a type from its weight, or are unknown.
_TUNERS = (
    *("LORA", "ADALORA", "BEFT", "BOFT", "C3A", "FOURIERFT", "GRALORA", "IA3", "LILY"),
    *("MISS", "OFT", "PVERA", "RANDLORA", "ROAD", "VBLORA", "VERA", "WAVEFT"),
)
_LORA_STARTS = (True, False, "gaussian", "eva", "nora")
_VARIANTS_ON_FLOATS = ("use_dora", "kasa_config", "use_bdlora", "velora_config")


def _is_packed(module: Any) -> bool:
    """A module, or the one within a tuner's layer."""
    return isinstance(_unwrapped(module), PackedModule)


def _unwrapped(module: Any) -> Any:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def _setting_on_floats(config: Any) -> str | None:
    """The setting, if any, by which a tuner would read or write the weights of a layer."""
    if config.peft_type not in _TUNERS:
        return str(config.peft_type.value)
    if (start := getattr(config, "init_lora_weights", True)) not in _LORA_STARTS:
        return f"init_lora_weights={start!r}"
    if getattr(config, "init_weights", None) == "bat":
        return "init_weights='bat'"
    return next((name for name in _VARIANTS_ON_FLOATS if getattr(config, name, None)), None)


def _refuse(name: str, setting: str) -> NoReturn:
    raise UnsupportedError(f"{name}: {setting} needs weights in floats, and these are packed")


def _refuse_trained_weights(config: Any, name: str, module: Any) -> None:
    """The settings that choose weights apart from `target_modules`."""
    is_saved = name.endswith(tuple(getattr(config, "modules_to_save", None) or ()))
    if is_saved and holds_packed(module):
        _refuse(name, "modules_to_save")
    if isinstance(module, PackedEmbedding) and getattr(config, "trainable_token_indices", None):
        _refuse(name, "trainable_token_indices")
    if isinstance(module, PackedModule):
        targets = tuple(f".{target}" for target in getattr(config, "target_parameters", None) or ())
        if any(f".{name}.{own}".endswith(targets) for own, _ in module.named_parameters(recurse=False)):
            _refuse(name, "target_parameters")


def _is_target(model: nn.Module, matches: Callable[[Any, str], Any], config: Any, name: str) -> Any:
    """A tuner asks this about every module before it changes any."""
    module, found = _unwrapped(model.get_submodule(name)), matches(config, name)
    _refuse_trained_weights(config, name, module)
    if not isinstance(module, PackedModule):
        return found
    if isinstance(module, PackedLinear | PackedEmbedding):
        if found and (setting := _setting_on_floats(config)):
            _refuse(name, setting)
        if found and isinstance(module, PackedEmbedding):
            _refuse(name, "an adapter of an embedding")
        return found
    if passed := [
        one for one in (name, *(f"{name}.{own}" for own in module.replaced)) if matches(config, one)
    ]:
        # Without the layer's number, Python shows it once.
        names = sorted(
            {".".join("*" if part.isdigit() else part for part in one.split(".")) for one in passed}
        )
        warnings.warn(
            f"packed experts and routers take no adapter, so {names} stay as they are", stacklevel=2
        )
        return False
    return found


def _refuse_merging(*arguments: Any, **options: Any) -> NoReturn:
    raise NotImplementedError("an adapter cannot be merged into packed weights; leave it beside them")


def _check_merging(model: nn.Module, check: Callable[[], None]) -> None:
    """Before the first layer, which may be a dense one that would merge and drop its adapter."""
    if any(hasattr(module, "base_layer") and _is_packed(module) for module in model.modules()):
        _refuse_merging()
    check()


def _guard(owner: Any, name: str, module: nn.Module | None) -> None:
    if name == "base_layer" and hasattr(type(owner), "merge") and _is_packed(module):
        owner.merge = _refuse_merging
    is_tuner = name == "model" and hasattr(type(owner), "_check_target_module_exists")
    if is_tuner and module is not None and holds_packed(module):
        owner._check_target_module_exists = partial(_is_target, module, owner._check_target_module_exists)
        owner._check_merge_allowed = partial(_check_merging, module, owner._check_merge_allowed)


def guard_tuners() -> None:
    nn.modules.module.register_module_module_registration_hook(_guard)
