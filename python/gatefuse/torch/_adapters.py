"""Refuses an adapter with tensors that a model has no place for. PEFT and transformers would only warn."""

from collections.abc import Collection
from functools import partial
from typing import Any

from gatefuse._native import UnsupportedError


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


def _load_adapter(
    model: Any, peft_model_id: Any = None, adapter_name: str | None = None, *arguments: Any, **options: Any
) -> Any:
    """transformers loads in a way of its own, and tells only afterwards what was left over."""
    report = type(model).load_adapter(model, peft_model_id, adapter_name, *arguments, **options)
    if report.unexpected_keys:
        model.delete_adapter(adapter_name or "default")
        raise _refusal(report.unexpected_keys)
    return report


def refuse_unused_tensors(model: Any) -> None:
    model.register_load_state_dict_pre_hook(_check_state)
    model.load_adapter = partial(_load_adapter, model)
