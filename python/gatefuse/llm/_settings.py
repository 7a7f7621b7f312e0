"""How an answer is sampled: gatefuse's defaults, then the file's, then the caller's."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from gatefuse import _native
from gatefuse._advice import warn

_LARGEST = 2**31 - 1
_COUNTS = {"max_tokens": _LARGEST, "top_k": _LARGEST, "seed": 2**64 - 1}
_NUMBERS = {"temperature": 1e6, "top_p": 1.0, "min_p": 1.0}
_STORED_NAMES = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# What a file may ask for beyond these, with the value that turns each off.
_ABSENT_SAMPLERS = {"penalty_repeat": 1, "mirostat": 0, "xtc_probability": 0}


def as_count(name: str, value: object, lowest: int, highest: int = _LARGEST) -> int:
    if not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        raise ValueError(f"{name}: expected an integer from {lowest} to {highest}, got {value!r}")
    return int(value)


def _as_number(name: str, value: object, highest: float) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= highest:
        raise ValueError(f"{name}: expected a number from 0 to {highest:g}, got {value!r}")
    return float(value)


@dataclass(kw_only=True)
class Settings:
    max_tokens: int | None = None
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in _NUMBERS:
                setattr(self, name, _as_number(name, value, _NUMBERS[name]))
            elif value is not None or name == "top_k":
                setattr(self, name, as_count(name, value, 0, _COUNTS[name]))

    def sampling(self) -> "_native.Sampling":
        seed = secrets.randbits(64) if self.seed is None else self.seed
        return self.temperature, self.top_k, max(self.top_p, 1e-9), self.min_p, seed


NAMES = tuple(field.name for field in fields(Settings))


def stored_settings(metadata: Mapping[str, Any]) -> Settings:
    """The defaults for a file. In files, a value out of range stands for the end of the range."""
    stored: dict[str, Any] = {}
    for name, stored_name in _STORED_NAMES.items():
        key = f"general.sampling.{stored_name}"
        if (value := metadata.get(key)) is None:
            continue
        if not isinstance(value, int | float) or value != value:
            raise ValueError(f"{key}: expected a number, got {value!r}")
        value = min(max(value, 0), (_COUNTS | _NUMBERS)[name])
        stored[name] = int(value) if name in _COUNTS else value
    for name, off in _ABSENT_SAMPLERS.items():
        if metadata.get(f"general.sampling.{name}", off) != off:
            problem = f"the file recommends general.sampling.{name}, which gatefuse does not apply"
            warn(problem, "if answers repeat themselves, raise $temperature", 3)
    return Settings(**stored)
