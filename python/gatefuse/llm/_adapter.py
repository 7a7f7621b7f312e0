"""Reads a LoRA adapter, in PEFT's format or llama.cpp's, as side products of a model's matrices."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path as FilePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gatefuse import _native
from gatefuse._conventions import Conventions, Part, Source
from gatefuse._gguf import GGUFFile, Path
from gatefuse._kinds import kind_of
from gatefuse._matmul import dequantize
from gatefuse._native import UnsupportedError
from gatefuse._packed import Packed

Matrix = NDArray[np.float32]

_SETTINGS, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MOST_SETTINGS_BYTES = 1 << 20
# With any of these, the adapter computes something else than its tensors say.
_VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "fan_in_fan_out", "kasa_config", "layer_replication"),
    *("lora_bias", "modules_to_save", "trainable_token_indices", "use_bdlora", "use_dora", "use_qalora"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the model's weights


class _Pair(NamedTuple):
    """It adds `up @ down` to the module or the tensor `label`."""

    label: str
    source: Source | None
    down: Matrix
    up: Matrix


def _shown(name: object) -> str:
    return repr(name)[:200]


def _in_pairs(tensors: Mapping[str, Packed], pattern: str) -> Iterator[tuple[str, Matrix, Matrix]]:
    """The pattern finds a tensor's target, and its side, A or B."""
    sides: dict[str, dict[str, Packed]] = {}
    for name, tensor in tensors.items():
        if (found := re.fullmatch(pattern, name)) is None:
            raise UnsupportedError(f"gatefuse does not apply the tensor {_shown(name)}")
        sides.setdefault(found[1], {})[found[2].upper()] = tensor
    if not sides:
        raise ValueError("it has no tensors")
    for target, own in sides.items():
        shapes = [own[side].shape if side in own else () for side in "AB"]
        if any(len(shape) > 2 for shape in shapes):
            raise UnsupportedError(f"gatefuse applies no adapter to experts, such as {_shown(target)}")
        if any(len(shape) != 2 or 0 in shape for shape in shapes) or shapes[0][0] != shapes[1][1]:
            raise ValueError(f"{_shown(target)}: expected two matrices of one rank, got {shapes}")
        yield target, dequantize(own["A"]), dequantize(own["B"])


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
        raise ValueError(f"{name}: expected a number, got {_shown(value)}")
    return float(value)


def _read_gguf(path: FilePath, model: Conventions) -> Iterator[_Pair]:
    with GGUFFile(path) as file:
        keys = file.metadata
        if keys.get("general.type") != "adapter":
            raise ValueError(f"expected an adapter, got {kind_of(keys)}")
        if (name := keys.get("general.architecture")) != model.architecture:
            raise ValueError(
                f"it is for a model of the architecture {_shown(name)}, not {model.architecture!r}"
            )
        if keys.get("adapter.type") != "lora":
            raise UnsupportedError(f"adapter.type: expected 'lora', got {_shown(keys.get('adapter.type'))}")
        if "adapter.alora.invocation_tokens" in keys:
            raise UnsupportedError("gatefuse does not apply adapter.alora.invocation_tokens")
        alpha = _number("adapter.lora.alpha", keys.get("adapter.lora.alpha", 0))
        for target, down, up in _in_pairs(file.tensors, r"(.*)\.weight\.lora_([ab])"):
            yield _Pair(target, Source([Part(target)]), down, up * (alpha / len(down) if alpha else 1))


def _read_settings(path: FilePath) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            settings = json.loads(file.read(_MOST_SETTINGS_BYTES))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{_SETTINGS}: expected JSON of up to 1 MB: {error}") from None
    if not isinstance(settings, dict) or not isinstance(settings.get("alpha_pattern") or {}, dict):
        raise ValueError(f"{_SETTINGS}: expected the settings of PEFT")
    if settings.get("peft_type") != "LORA":
        raise UnsupportedError(f"peft_type: expected 'LORA', got {_shown(settings.get('peft_type'))}")
    for name in _VARIANTS:
        if settings.get(name):
            raise UnsupportedError(f"gatefuse does not apply {name}={_shown(settings[name])}")
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise UnsupportedError(f"init_lora_weights={_shown(start)} needs other weights than the model's")
    return settings


def _read_peft(folder: FilePath, model: Conventions) -> Iterator[_Pair]:
    import safetensors

    settings = _read_settings(folder / _SETTINGS)
    try:
        stored = safetensors.deserialize((folder / _WEIGHTS).read_bytes())  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ValueError(f"{_WEIGHTS}: {error}") from None
    tensors = {}
    for name, tensor in stored:
        # PEFT saves the whole of an adapted embedding or output matrix.
        if whole := re.fullmatch(r"(?:base_model\.model\.)?(.*)\.base_layer\.(?:weight|_extra_state)", name):
            raise UnsupportedError(f"gatefuse applies no adapter to {_shown(whole[1])}")
        if tensor["dtype"] not in ("F32", "F16", "BF16") or not tensor["data"]:
            raise ValueError(f"{_shown(name)}: expected floats, got {tensor['dtype']} {tensor['shape']}")
        data = np.frombuffer(tensor["data"], np.uint8).reshape(*tensor["shape"][:-1], -1)
        tensors[name] = Packed(data, tensor["dtype"])
    for target, down, up in _in_pairs(tensors, r"(?:base_model\.model\.)?(.*)\.lora_([AB])\.weight"):
        patterns = (settings.get("alpha_pattern") or {}).items()
        try:
            alphas = [alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", target)]
        except re.error as error:
            raise ValueError(f"alpha_pattern: {error}") from None
        alpha = _number("lora_alpha", alphas[0] if alphas else settings.get("lora_alpha", 8))
        scale = alpha / (math.sqrt(len(down)) if settings.get("use_rslora") else len(down))
        yield _Pair(target, model.source(target), down, up * scale)


def _products(pair: _Pair, model: Conventions) -> Iterator[_native.Lora]:
    """In the order of the model's file."""
    label, source, down, up = pair
    if source is None:
        raise UnsupportedError(f"gatefuse applies no adapter to {_shown(label)}")
    shapes = [shape for part in source.parts if (shape := model.matrix_shape(part.name))]
    if len(shapes) != len(source.parts):
        raise ValueError(f"the model has no matrix for {_shown(label)}, so it is another model's adapter")
    spans = [range(shape[0])[part.rows] for part, shape in zip(source.parts, shapes, strict=True)]
    expected, given = [sum(map(len, spans)), *shapes[0][1:]], [len(up), down.shape[1]]
    if given != expected:
        raise ValueError(
            f"{_shown(label)}: expected shape {expected}, got {given}, so it is another model's adapter"
        )
    peaks = [float(np.abs(matrix).max()) for matrix in (down, up)]
    if not peaks[0] * peaks[1] < 1e9:
        raise ValueError(f"{_shown(label)} holds NaN or huge values, so the adapter is damaged")
    # Both sides get about the same size, which keeps them well within float16. A power of two rounds nothing.
    balance = 2.0 ** round(math.log2(peaks[1] / peaks[0]) / 2) if all(peaks) else 0.0
    down, up = down * balance, up * (balance and 1 / balance)
    down = down if source.columns is None else down[:, np.argsort(source.columns)]
    up = up if source.rows is None else up[np.argsort(source.rows)]
    pieces = np.split(up, np.cumsum([len(span) for span in spans[:-1]], dtype=int))
    for part, span, rows in zip(source.parts, spans, pieces, strict=True):
        halves = (matrix.astype(np.float16).tobytes() for matrix in (down, rows))
        yield _native.Lora(_shown(label), f"{part.name}.weight", span.start, len(span), len(down), *halves)


def check_adapter(path: Path) -> None:
    """Finds a wrong path before a model is downloaded."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise ValueError(f"lora: expected the path of a file or a folder, got {type(path).__name__}")
    os.stat(path)  # for FileNotFoundError and its kin


def read_adapter(path: Path, file: GGUFFile) -> list[_native.Lora]:
    """`path` is a GGUF file, a folder that PEFT has saved, or one of the two files in such a folder."""
    own = FilePath(os.fsdecode(path))
    model = Conventions(file.metadata, file.tensors)
    folder = own if own.is_dir() else own.parent if own.name in (_SETTINGS, _WEIGHTS) else None
    try:
        pairs = _read_gguf(own, model) if folder is None else _read_peft(folder, model)
        return [product for pair in pairs for product in _products(pair, model)]
    except ValueError as error:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else ValueError
        raise kind(f"{own}: {str(error).removeprefix(f'{own}: ')}") from None
