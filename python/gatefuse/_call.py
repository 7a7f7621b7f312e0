"""What the calls on every library's arrays share."""

from collections.abc import Callable
from typing import Any

from gatefuse._options import AnyArray

Arguments = dict[str, Any]

# A short way for the usual types of a call's first array. Each library's module adds its own.
runners: dict[type, Callable[[str, AnyArray, Arguments], Any]] = {}


def returned(results: list[Any], arguments: Arguments) -> Any:
    if len(results) == 1:
        return results[0]
    return tuple(results) if results else arguments.get("out")
