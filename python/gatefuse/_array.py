"""Arrays that gatefuse owns, for devices and types that the caller's library lacks."""

import math
import operator
from types import EllipsisType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gatefuse import _native
from gatefuse._options import DType

Index: TypeAlias = int | slice | EllipsisType


def dtype_name(dtype: DType) -> str:
    """The name that NumPy and PyTorch share, such as "float16"."""
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    try:
        return str(np.dtype(dtype))
    except (TypeError, ValueError):
        return str(dtype)


def numpy_dtype(name: str) -> Any:
    if name != "bfloat16":
        return name
    try:
        import ml_dtypes
    except ImportError:
        raise _native.UnsupportedError("NumPy has no bfloat16; add it with: pip install ml_dtypes") from None
    return ml_dtypes.bfloat16


class Array(_native.View):
    """An array on any device, as `to_device` gives it. Operators on it give arrays on the same device.

    It has a `shape`, `strides` in bytes, and the names of its `dtype` and `device`. Indexing and `reshape`
    give views, and DLPack lends it to other libraries.
    """

    def numpy(self) -> NDArray[Any]:
        """The values as a NumPy array: a copy from a GPU, and otherwise a view."""
        host = self if self.device == "cpu" else _native.copy_to(self, "cpu")
        interface = {
            "version": 3,
            "data": (host._address, host._read_only),
            "shape": host.shape,
            "strides": host.strides,
            "typestr": f"<u{host._element_bytes}",
        }
        bits = np.asarray(SimpleNamespace(__array_interface__=interface, owner=host))
        values: np.ndarray[Any, Any] = bits.view(numpy_dtype(host.dtype))
        return values

    def reshape(self, *shape: int) -> "Array":
        """A view of a dense array with other sizes, one of which may be -1."""
        count, sizes = math.prod(self.shape), [operator.index(size) for size in shape]
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = count // -math.prod(sizes)
        if math.prod(sizes) != count or any(size < 0 for size in sizes):
            raise ValueError(f"reshape: shape: expected one of {count} values, got {list(shape)}")
        if not self._is_dense:
            raise ValueError(f"reshape: expected a dense array, got strides {list(self.strides)}")
        strides = [self._element_bytes * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        return Array(self._strided(0, sizes, strides, self._read_only))

    def __getitem__(self, key: Index | tuple[Index, ...]) -> "Array":
        """A view by integers and slices, which keeps at least one axis."""
        indices = list(key) if isinstance(key, tuple) else [key]
        rest = next((place for place, index in enumerate(indices) if index is ...), len(indices))
        del indices[rest : rest + 1]
        if len(indices) > len(self.shape):
            raise IndexError(f"expected at most {len(self.shape)} indices, got {len(indices)}")
        indices[rest:rest] = [slice(None)] * (len(self.shape) - len(indices))
        offset, shape, strides = 0, list[int](), list[int]()
        for index, size, stride in zip(indices, self.shape, self.strides, strict=True):
            chosen = range(size)[index]  # type: ignore[index]
            if isinstance(chosen, int):
                offset += chosen * stride
                continue
            offset += chosen.start * stride if chosen else 0
            shape.append(len(chosen))
            strides.append(stride * chosen.step if len(chosen) > 1 else stride)
        return Array(self._strided(offset, shape, strides, self._read_only))

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and self.device != "cpu":
            raise ValueError(f"an array on {self.device} cannot become a NumPy array without a copy")
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        *,
        stream: object = None,  # of no concern: a call that writes an Array is finished on return
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if self.device.startswith("vulkan"):
            raise BufferError("DLPack cannot share an array on Vulkan; copy it with numpy()")
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the array is on {self.device}; move it with gatefuse.to_device")
        view = _native.copy_to(self, self.device) if copy else self
        return view._lend(max_version is not None and max_version[0] >= 1)

    def __repr__(self) -> str:
        return f"<gatefuse.Array {self.dtype} {list(self.shape)} on {self.device}>"
