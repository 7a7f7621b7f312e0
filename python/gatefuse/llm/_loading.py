"""The options with which a model is put on a device."""

from dataclasses import dataclass
from typing import Literal

from tqdm import tqdm

from gatefuse import _native
from gatefuse._devices import refuse_left_out
from gatefuse._gguf import GGUFFile
from gatefuse._options import Device, Precision
from gatefuse.llm._settings import as_count


@dataclass
class Loading:
    device: Device = "auto"
    context: int | None = None
    sequences: int = 1
    cpu_experts: int | Literal["all", "auto"] = "auto"
    threads: int = 0
    precision: Precision = "fast"
    batch_invariant: bool = False
    progress: bool = False

    def __post_init__(self) -> None:
        self.context = None if self.context is None else as_count("context", self.context, 1, 1 << 24)
        self.sequences = as_count("sequences", self.sequences, 1)
        self.threads = as_count("threads", self.threads, 0, 4096)
        if self.cpu_experts not in ("all", "auto"):
            self.cpu_experts = as_count("cpu_experts", self.cpu_experts, 0)
        if self.precision not in ("fast", "exact"):
            raise ValueError(f"precision: expected 'fast' or 'exact', got {self.precision!r}")
        refuse_left_out(self.device)

    def examine(self, file: GGUFFile) -> None:
        """Refuses from the header what `decoder` would refuse."""
        _native.examine(*self._arguments(file, self.context or 0))

    def decoder(self, file: GGUFFile, context: int) -> _native.Decoder:
        disable = None if self.progress else True  # None asks whether there is a terminal
        with tqdm(desc="loading", unit="B", unit_scale=True, leave=False, disable=disable) as bar:

            def advance(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            is_exact = self.precision == "exact"
            return _native.Decoder(
                *self._arguments(file, context), is_exact, bool(self.batch_invariant), advance
            )

    def _arguments(self, file: GGUFFile, context: int) -> tuple[_native.File, str, int, int, int | None, int]:
        layers = self.cpu_experts
        host_layers = None if layers == "auto" else 2**31 - 1 if layers == "all" else layers
        return file._contents()[0], str(self.device), context, self.sequences, host_layers, self.threads
