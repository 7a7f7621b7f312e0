"""Runs an operator, and gives its results in the library of its first array."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from gatefuse import _native
from gatefuse._array import Array, numpy_dtype
from gatefuse._call import Arguments, returned, runners
from gatefuse._options import AnyArray
from gatefuse._packed import Packed

Function = TypeVar("Function", bound=Callable[..., Any])


def _like(first: AnyArray, result: Array) -> AnyArray:
    """The result in the library of `first`, or as it is if that has no from_dlpack."""
    if hasattr(first, "__array_namespace__"):
        library = first.__array_namespace__()
    else:
        library = sys.modules.get(type(first).__module__.partition(".")[0])
    return library.from_dlpack(result) if hasattr(library, "from_dlpack") else result


def _run_on_numpy(name: str, first: AnyArray, arguments: Arguments) -> Any:
    call = _native.Call(name, arguments)
    results = [np.empty(shape, numpy_dtype(dtype)) for shape, dtype in call.results]
    call.run(results)
    return returned(results, arguments)


runners[np.ndarray] = _run_on_numpy


def run(name: str, first: AnyArray, arguments: Arguments) -> Any:
    if type(first) in runners:
        return runners[type(first)](name, first, arguments)
    if isinstance(first, np.ndarray):
        return _run_on_numpy(name, first, arguments)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(first, torch.Tensor):
        import gatefuse._torch_ops.dispatch as dispatch

        return dispatch.run(name, first, arguments)
    call = _native.Call(name, arguments)
    results = [Array(_native.allocate(shape, dtype, call.result_place)) for shape, dtype in call.results]
    call.run(results)
    return returned([_like(first, result) for result in results], arguments)


def operator(first: str) -> Callable[[Function], Function]:
    """Makes a function with no body run the operator of its name, where the argument `first` lives.

    An argument that is left out takes the operator's own default, which the signature must repeat.
    """

    def decorate(declared: Function) -> Function:
        name = declared.__name__
        positional = declared.__code__.co_varnames[: declared.__code__.co_argcount]

        def call(*values: Any, **arguments: Any) -> Any:
            declared(*values, **arguments)  # raises Python's own TypeError for a call that does not fit
            arguments.update(zip(positional, values, strict=False))
            array = arguments[first]
            return run(name, array.data if isinstance(array, Packed) else array, arguments)

        # torch.compile counts its compilations by the code object, and limits them.
        call.__code__ = call.__code__.replace(co_name=name)
        return cast(Function, functools.wraps(declared)(call))

    return decorate
