"""Runs an operator, and gives its results in the library of its first array."""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gatefuse import _native
from gatefuse._array import Array, numpy_dtype
from gatefuse._devices import refuse_left_out
from gatefuse._options import AnyArray

Arguments = dict[str, Any]


def prepare(name: str, arguments: Arguments) -> _native.Call:
    try:
        return _native.Call(name, arguments)
    except ValueError as error:
        if named := re.match(r"device[^']*'([^']*)'", str(error)):
            refuse_left_out(named[1])
        raise


def returned(results: list[Any], arguments: Arguments) -> Any:
    if len(results) == 1:
        return results[0]
    return tuple(results) if results else arguments.get("out")


def _like(first: AnyArray, result: Array) -> AnyArray:
    """The result in the library of `first`, or as it is if that has no from_dlpack."""
    if hasattr(first, "__array_namespace__"):
        library = first.__array_namespace__()
    else:
        library = sys.modules.get(type(first).__module__.partition(".")[0])
    return library.from_dlpack(result) if hasattr(library, "from_dlpack") else result


def _run_on_numpy(name: str, first: AnyArray, arguments: Arguments) -> Any:
    call = prepare(name, arguments)
    results = [np.empty(shape, numpy_dtype(dtype)) for shape, dtype in call.results]
    call.run(results)
    return returned(results, arguments)


# A short way for the usual types, to which gatefuse.torch adds its own.
runners: dict[type, Callable[[str, AnyArray, Arguments], Any]] = {np.ndarray: _run_on_numpy}


def run(name: str, first: AnyArray, arguments: Arguments) -> Any:
    if type(first) in runners:
        return runners[type(first)](name, first, arguments)
    if isinstance(first, np.ndarray):
        return _run_on_numpy(name, first, arguments)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(first, torch.Tensor):
        import gatefuse.torch._dispatch as dispatch

        return dispatch.run(name, first, arguments)
    call = prepare(name, arguments)
    results = [Array(_native.allocate(shape, dtype, call.result_place)) for shape, dtype in call.results]
    call.run(results)
    return returned([_like(first, result) for result in results], arguments)
