"""GGUF files, mapped into memory."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

from gatefuse import _hub, _native
from gatefuse._array import Array
from gatefuse._packed import Packed

Path: TypeAlias = str | bytes | os.PathLike[str]
Value = TypeVar("Value")


def locate(path: Path, check: "Callable[[GGUFFile], object] | None" = None) -> Path:
    """Downloads an `hf:` name, unless `check` refuses the file's header. Any other path stays as it is."""
    if not isinstance(path, str) or not path.startswith("hf:"):
        return path
    name = path
    return _hub.download(name, lambda header: check and check(GGUFFile(name, header)))


def open_file(path: Path) -> _native.File:
    path = locate(path)
    if not isinstance(path, str | bytes | os.PathLike):
        raise ValueError(f"path: expected a file's path, got {type(path).__name__}")
    if b"\0" in os.fsencode(path):
        raise ValueError("path: expected a file's path, got one with a null byte")
    os.stat(path)  # for FileNotFoundError and its kin
    return _native.File(os.fsencode(path))


def read_only(view: _native.View, number: int) -> Packed:
    return Packed(Array(view._strided(0, view.shape, view.strides, True)).numpy(), number)


class _Lazy(Mapping[str, Value]):
    """Reads a value when it is asked for: a vocabulary is long, and a tensor's type may be unknown."""

    def __init__(self, names: list[str], read: Callable[[int], Value]) -> None:
        self._indices = {name: index for index, name in enumerate(names)}
        self._read = read

    def __getitem__(self, name: str) -> Value:
        return self._read(self._indices[name])

    def __contains__(self, name: object) -> bool:
        return name in self._indices

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)


class GGUFFile:
    """A model in one file or several, from `open_gguf`. Its tensors stay valid after it is closed."""

    def __init__(self, path: Path, _header: _native.File | None = None) -> None:
        file = open_file(path) if _header is None else _header
        metadata = _Lazy(file.keys(), file.value)
        tensors = _Lazy(file.tensor_names(), lambda index: read_only(*file.tensor(index)))
        self._path = os.fsdecode(path)
        self._open: tuple[_native.File, _Lazy[Any], _Lazy[Packed]] | None = file, metadata, tensors

    def _contents(self) -> tuple[_native.File, _Lazy[Any], _Lazy[Packed]]:
        contents = self._open
        if contents is None:
            raise ValueError(f"{self._path}: the file is closed")
        return contents

    @property
    def metadata(self) -> Mapping[str, Any]:
        """Numbers, booleans, strings and lists, by key."""
        return self._contents()[1]

    @property
    def tensors(self) -> Mapping[str, Packed]:
        """Read-only views of the file, by name. Those of float types serve as biases and norm weights too."""
        return self._contents()[2]

    @property
    def moe_layers(self) -> list[int]:
        """The numbers of the layers that have experts."""
        return self._contents()[0].moe_layers()

    def close(self) -> None:
        """Lets go of the file, which is unmapped once none of its tensors lives."""
        self._open = None

    def __enter__(self) -> "GGUFFile":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gatefuse.GGUFFile {self._path!r}>"


def open_gguf(path: Path) -> GGUFFile:
    """Maps a GGUF file, or all of a split model given any part. Nothing is read until it is used.

    Wherever a path is taken, `hf:OWNER/REPO[:QUANT]` or `hf:OWNER/REPO/FILE` downloads the file first.
    """
    return GGUFFile(path)
