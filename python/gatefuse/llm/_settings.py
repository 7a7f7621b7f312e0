"""How an answer is sampled, and where it ends: gatefuse's defaults, then the file's, then the caller's."""

import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from gatefuse import _native
from gatefuse._advice import warn

_LARGEST = 2**31 - 1
_COUNTS = {
    "max_tokens": _LARGEST,
    "top_k": _LARGEST,
    "seed": 2**64 - 1,
    "log_probabilities": 32,
    "cache_group": 2**64 - 1,
}
_NUMBERS = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}
_LARGEST_BIAS = 1e6
_STORED_NAMES = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# What a file may ask for beyond these. A value of 0 turns each off.
_ABSENT_SAMPLERS = ("mirostat", "xtc_probability")


def as_count(name: str, value: object, lowest: int, highest: int = _LARGEST) -> int:
    if not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        raise ValueError(f"{name}: expected an integer from {lowest} to {highest}, got {value!r}")
    return int(value)


def _as_number(name: str, value: object, lowest: float, highest: float) -> float:
    if not isinstance(value, Real) or not lowest <= float(value) <= highest:
        raise ValueError(f"{name}: expected a number from {lowest:g} to {highest:g}, got {value!r}")
    return float(value)


def _as_biases(given: object) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise ValueError(f"logit_bias: expected a dict from token ids to numbers, got {type(given).__name__}")
    return {
        as_count("logit_bias", token, 0): _as_number("logit_bias", bias, -math.inf, _LARGEST_BIAS)
        for token, bias in given.items()
    }


def _as_allowed(given: object) -> list[int]:
    ids = [as_count("allowed_tokens", token, 0) for token in given] if isinstance(given, Iterable) else []
    if not ids:
        raise ValueError("allowed_tokens: expected a list of at least one token id")
    return ids


def _as_stops(given: object) -> list[str]:
    stops: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for stop in stops:
        if not isinstance(stop, str) or not stop:
            raise ValueError(f"stop: expected strings that are not empty, got {stop!r}")
    return stops


@dataclass(kw_only=True)
class Settings:
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_tokens: Sequence[int] | None = None
    log_probabilities: int | None = None
    json_schema: Mapping[str, Any] | None = None
    ignore_eos: bool = False
    cache_group: int = 0

    def __post_init__(self) -> None:
        for name, bounds in _NUMBERS.items():
            setattr(self, name, _as_number(name, getattr(self, name), *bounds))
        for name, highest in _COUNTS.items():
            if (value := getattr(self, name)) is not None or name in ("top_k", "cache_group"):
                setattr(self, name, as_count(name, value, 0, highest))
        self.stop = _as_stops(() if self.stop is None else self.stop)
        self.logit_bias = _as_biases({} if self.logit_bias is None else self.logit_bias)
        self.allowed_tokens = None if self.allowed_tokens is None else _as_allowed(self.allowed_tokens)

    def require_ids_below(self, vocabulary: int) -> None:
        as_count("logit_bias", max(self.logit_bias, default=0), 0, vocabulary - 1)
        as_count("allowed_tokens", max(self.allowed_tokens or [0]), 0, vocabulary - 1)

    def sampling(self) -> _native.Sampling:
        return _native.Sampling(
            self.temperature,
            self.top_k,
            max(self.top_p, 1e-9),
            self.min_p,
            secrets.randbits(64) if self.seed is None else self.seed,
            self.repetition_penalty,
            self.presence_penalty,
            self.frequency_penalty,
            self.logit_bias,
        )


# Those that the command takes as they are.
NAMES = tuple(
    field.name for field in fields(Settings) if field.name not in ("json_schema", "ignore_eos", "cache_group")
)


def stored_settings(metadata: Mapping[str, Any]) -> Settings:
    """The defaults for a file. In files, a value out of range stands for the end of the range."""
    stored: dict[str, Any] = {}
    for name, stored_name in _STORED_NAMES.items():
        key = f"general.sampling.{stored_name}"
        if (value := metadata.get(key)) is None:
            continue
        if not isinstance(value, int | float) or value != value:
            raise ValueError(f"{key}: expected a number, got {value!r}")
        if name in _COUNTS:
            stored[name] = int(min(max(value, 0), _COUNTS[name]))
        elif name != "repetition_penalty" or value > 0:  # a factor of 0 can only mean that there is none
            stored[name] = min(max(value, _NUMBERS[name][0]), _NUMBERS[name][1])
    for name in _ABSENT_SAMPLERS:
        if metadata.get(f"general.sampling.{name}", 0) != 0:
            problem = f"the file recommends general.sampling.{name}, which gatefuse does not apply"
            warn(problem, "if answers repeat themselves, raise $temperature or $repetition_penalty", 3)
    return Settings(**stored)
