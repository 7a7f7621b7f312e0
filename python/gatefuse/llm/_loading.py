"""The options with which a model is put on a device."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from tqdm import tqdm

from gatefuse import _native
from gatefuse._devices import refuse_left_out
from gatefuse._gguf import GGUFFile, Path, locate
from gatefuse._kinds import refuse_other_kinds
from gatefuse._options import Device, Precision
from gatefuse.llm._adapter import check_adapter, read_adapter
from gatefuse.llm._requests import Engine
from gatefuse.llm._settings import as_count

KvType = Literal["f16", "q8_0"]

_DRAFTERS = ("auto", "none", "lookup", "head")
_MOST_DRAFTS = 15
_UNITS = {"m": 10**6, "mb": 10**6, "g": 10**9, "gb": 10**9, "mib": 2**20, "gib": 2**30}


def _bytes_of(size: int | str) -> int:
    if isinstance(size, str):
        found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]*)?) ?([a-z]+)", size.lower())
        if found is None or found[2] not in _UNITS:
            raise ValueError(f"gpu_memory: expected MB, GB, MiB or GiB, such as '12GB', got {size!r}")
        size = int(float(found[1]) * _UNITS[found[2]])
    return as_count("gpu_memory", size, 1, 1 << 60)


@dataclass(kw_only=True)
class Loading:
    device: Device = "auto"
    context: int | None = None
    sequences: int | None = None
    cache_tokens: int | None = None
    kv_type: KvType = "f16"
    cpu_experts: int | Literal["all", "auto"] = "auto"
    gpu_memory: int | str | None = None
    threads: int = 0
    precision: Precision = "fast"
    batch_invariant: bool = False
    draft: Path = "auto"
    draft_tokens: int | None = None
    lora: Path | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        for name, highest in (("context", 1 << 24), ("sequences", 2**31 - 1), ("cache_tokens", 1 << 40)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, as_count(name, value, 1, highest))
        self.threads = as_count("threads", self.threads, 0, 4096)
        if self.cpu_experts not in ("all", "auto"):
            self.cpu_experts = as_count("cpu_experts", self.cpu_experts, 0)
        if self.gpu_memory is not None:
            self.gpu_memory = _bytes_of(self.gpu_memory)
        if not isinstance(self.draft, str | bytes | os.PathLike):
            raise ValueError(f"draft: expected one of {', '.join(_DRAFTERS)} or a path, got {self.draft!r}")
        if b"\0" in os.fsencode(self.draft):
            raise ValueError("draft: expected a file's path, got one with a null byte")
        if self.draft_tokens is not None:
            self.draft_tokens = as_count("draft_tokens", self.draft_tokens, 1, _MOST_DRAFTS)
        if self.lora is not None:
            check_adapter(self.lora)
        if self.kv_type not in ("f16", "q8_0"):
            raise ValueError(f"kv_type: expected 'f16' or 'q8_0', got {self.kv_type!r}")
        if self.precision not in ("fast", "exact"):
            raise ValueError(f"precision: expected 'fast' or 'exact', got {self.precision!r}")
        refuse_left_out(self.device)

    def refuse_unknown(self, file: GGUFFile) -> None:
        """Says what a file of another kind or architecture is, before its vocabulary can be found wanting."""
        refuse_other_kinds(file)
        if file.metadata.get("general.architecture") not in _native.architectures():
            self.plan(file)

    def plan(self, file: GGUFFile) -> dict[str, Any]:
        """From the header alone, it describes the engine that `load` would give, or refuses as that would."""
        return _native.plan(*self._arguments(file))

    def load(self, file: GGUFFile) -> Engine:
        adapter = []
        if self.lora is not None:
            self.plan(file)  # which checks the keys that the adapter's reader relies on
            adapter = read_adapter(self.lora, file)
        disable = None if self.progress else True  # None asks whether there is a terminal
        with tqdm(desc="loading", unit="B", unit_scale=True, leave=False, disable=disable) as bar:

            def advance(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            return Engine(_native.Engine(*self._arguments(file), advance, adapter), self.progress)

    @cached_property
    def _drafter(self) -> bytes:
        """A name, or a path that cannot be taken for one."""
        return os.fsencode(self.draft if self.draft in _DRAFTERS else os.path.abspath(locate(self.draft)))

    def _arguments(self, file: GGUFFile) -> tuple[_native.File, str, _native.EngineOptions]:
        refuse_other_kinds(file)
        layers = self.cpu_experts
        options = _native.EngineOptions(
            context=self.context or 0,
            sequences=self.sequences or 0,
            cache_tokens=self.cache_tokens or 0,
            kv_type=self.kv_type,
            host_layers=None if layers == "auto" else 2**31 - 1 if layers == "all" else layers,
            gpu_bytes=int(self.gpu_memory or 0),
            threads=self.threads,
            exact=self.precision == "exact",
            batch_invariant=bool(self.batch_invariant),
            draft=self._drafter,
            draft_tokens=self.draft_tokens or 0,
        )
        return file._contents()[0], str(self.device), options
