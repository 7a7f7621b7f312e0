"""Weights in the block formats of GGUF."""

from typing import Any, NamedTuple

from gatefuse import _native
from gatefuse._array import dtype_name
from gatefuse._options import AnyArray


class Format(NamedTuple):
    name: str
    number: int
    block_values: int
    block_bytes: int


FORMATS = {key: Format(*entry) for entry in _native.TYPES for key in entry[:2]}
FLOAT_FORMATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def _layout(data: AnyArray) -> tuple[tuple[int, ...], str]:
    # The attributes also serve tensors that have no data, as under torch.compile.
    if hasattr(data, "shape") and hasattr(data, "dtype"):
        return tuple(data.shape), dtype_name(data.dtype)
    return _native.describe(data, "packed", "data")[:2]


class Packed:
    """Weights as GGUF stores them. Make them with `packed`, or take them from `open_gguf`.

    `data` is the array of bytes, `type` the format's name, and `shape` counts decoded values. Indexing the
    leading axes gives a view, such as a range of experts or a half of a merged bank.
    """

    __slots__ = ("_number", "data")

    def __init__(self, data: AnyArray, type: str | int) -> None:
        key: Any = type.upper() if isinstance(type, str) else int(type) if isinstance(type, int) else None
        if key not in FORMATS:
            raise ValueError(f"packed: type: expected a GGUF type such as 'Q4_K' or its number, got {type!r}")
        name, number, _, block_bytes = FORMATS[key]
        shape, dtype = _layout(data)
        if dtype != "uint8" and FLOAT_FORMATS.get(dtype) != name:
            raise ValueError(f"packed: data: expected uint8 for {name}, got {dtype}")
        if not 1 <= len(shape) <= 4:
            raise ValueError(f"packed: data: expected 1 to 4 axes, got {len(shape)}")
        if dtype == "uint8" and shape[-1] % block_bytes != 0:
            raise ValueError(
                f"packed: data: expected rows of whole {name} blocks of {block_bytes} bytes, "
                f"got {shape[-1]} bytes"
            )
        self.data: AnyArray = data
        self._number = number

    @property
    def type(self) -> str:
        """The format's name, such as "Q4_K"."""
        return FORMATS[self._number].name

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the decoded values."""
        shape, dtype = _layout(self.data)
        if dtype != "uint8":
            return shape
        format = FORMATS[self._number]
        return (*shape[:-1], shape[-1] // format.block_bytes * format.block_values)

    def __getitem__(self, key: int | slice | tuple[int | slice, ...]) -> "Packed":
        indices = key if isinstance(key, tuple) else (key,)
        if len(indices) >= len(self.shape) or not all(
            isinstance(index, slice) or hasattr(index, "__index__") for index in indices
        ):
            raise IndexError("expected integers and slices for the leading axes; a packed row cannot be cut")
        return Packed(self.data[key], self._number)

    def __repr__(self) -> str:
        return f"<gatefuse.Packed {self.type} {list(self.shape)}>"


def packed(data: AnyArray, type: str | int) -> Packed:
    """Marks uint8 [N, row_bytes] or [E, N, row_bytes] as weights of a GGUF type, without a copy.

    `type` is a name such as "Q4_K", or GGUF's number. An array of floats serves as weights just as it is.
    """
    return Packed(data, type)
