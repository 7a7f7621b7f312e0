"""Finds devices, and puts arrays on them."""

import json
import os
import shlex
import sys
from typing import overload

from gatefuse import _native
from gatefuse._array import Array
from gatefuse._options import AnyArray, Device
from gatefuse._packed import Packed

_LEFT_OUT = {
    name: needs
    for name, is_built, needs in (
        ("cuda", _native.HAS_CUDA, "nvcc 12 or newer"),
        ("vulkan", _native.HAS_VULKAN, "glslc and the Vulkan headers"),
    )
    if not is_built
}

if sys.platform != "win32":
    os.register_at_fork(after_in_child=_native.forget_gpus)


def _rebuild_command(backend: str) -> str:
    """The pip command that installs the package again from where it came, with this back end."""
    import importlib.metadata

    try:
        record = importlib.metadata.distribution("gatefuse").read_text("direct_url.json")
    except importlib.metadata.PackageNotFoundError:
        record = None
    origin = json.loads(record or "{}")
    source = origin.get("url", "")
    if "vcs_info" in origin:
        source = f"{origin['vcs_info']['vcs']}+{source}@{origin['vcs_info']['commit_id']}"
    has_source = source and not source.endswith(".whl")
    options = ["--force-reinstall", "--no-deps", "--no-cache-dir"]
    setting = f"--config-settings=cmake.define.GATEFUSE_{backend.upper()}=ON"
    command = shlex.join(
        [sys.executable, "-m", "pip", "install", *options, setting, source if has_source else "."]
    )
    return f"run: {command}" if has_source else f"run in gatefuse's source folder: {command}"


def left_out_refusal(device: Device) -> str | None:
    """What to say if this build lacks the device's back end. The native module asks before it opens one."""
    backend = str(device).partition(",")[0].partition(":")[0]
    if backend not in _LEFT_OUT:
        return None
    return (
        f"device '{device}': this build has no such back end. "
        f"With {_LEFT_OUT[backend]} installed, {_rebuild_command(backend)}"
    )


def refuse_left_out(device: Device) -> None:
    if refusal := left_out_refusal(device):
        raise _native.UnsupportedError(refusal)


def open_device(device: Device) -> str:
    """The device's full name, such as "cuda:0"."""
    return _native.open_device(device)


def devices() -> list[str]:
    """The names of the devices present, best first."""
    return [
        name if name in ("cpu", "reference") else f"{name}:{index}"
        for name, count in _native.survey()
        for index in range(count)
    ]


def set_threads(threads: int) -> None:
    """Sets how many threads the CPU's operators use. 0, the default, takes all that the process may use."""
    if not isinstance(threads, int) or not 0 <= threads < 2**31:
        raise ValueError(f"set_threads: threads: expected a count, or 0 for all, got {threads!r}")
    _native.set_threads(threads)


@overload
def to_device(array: Packed, device: Device) -> Packed: ...
@overload
def to_device(array: AnyArray, device: Device) -> Array: ...
def to_device(array: AnyArray, device: Device) -> Array | Packed:
    """Copies an array or packed weights to a device, such as "cuda", "vulkan" or "cpu", to stay there."""
    if isinstance(array, Packed):
        return Packed(to_device(array.data, device), array.type)
    return Array(_native.copy_to(array, open_device(device)))
