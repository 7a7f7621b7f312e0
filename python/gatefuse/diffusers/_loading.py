"""Loads a GGUF file as a transformer of diffusers."""

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers.loaders import single_file_model, single_file_utils
from torch import nn

from gatefuse._gguf import GGUFFile, Path, locate
from gatefuse._kinds import is_language_model, kind_of
from gatefuse._matmul import dequantize
from gatefuse._native import UnsupportedError
from gatefuse._options import Device, Precision
from gatefuse._packed import FLOAT_FORMATS, Packed
from gatefuse.diffusers._linear import pack_linears
from gatefuse.diffusers._minimax import fuse_blocks
from gatefuse.diffusers._renaming import Checkpoint, renamed
from gatefuse.torch._modules import as_floats, checked_options, count_values, mapped

_PREFIX = "model.diffusion_model."
_SAME_CONVERTER = {"MiniMaxH3ImageTransformer2DModel": "MiniMaxH3Transformer3DModel"}


def _refuse_other_kinds(file: GGUFFile) -> None:
    if is_language_model(file.metadata) or file.metadata.get("general.type") in ("adapter", "mmproj"):
        raise UnsupportedError(f"expected a diffusion transformer, got {kind_of(file.metadata)}")


def _read_checkpoint(file: GGUFFile) -> Checkpoint:
    checkpoint: Checkpoint = {}
    for index, name in enumerate(file.tensors):
        stored = mapped(*file._contents()[0].tensor(index))
        if stored.type in FLOAT_FORMATS.values():
            checkpoint[name.removeprefix(_PREFIX)] = as_floats(stored)
        else:
            checkpoint[name.removeprefix(_PREFIX)] = stored if len(stored.shape) == 2 else dequantize(stored)
    return checkpoint


def _read_config(config: Any, subfolder: str, checkpoint: Checkpoint) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return dict(config)
    if config is None:
        shapes = {name: torch.empty(value.shape, device="meta") for name, value in checkpoint.items()}
        kind = single_file_utils.infer_diffusers_model_type(shapes)  # type: ignore[no-untyped-call]
        if kind == "v1":  # which it takes for all that it does not know
            raise ValueError(
                "diffusers cannot tell the model by its tensors; name its repository or folder as config"
            )
        config = single_file_utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]["pretrained_model_name_or_path"]
    config = os.fspath(config)
    is_own = os.path.isfile(config) or os.path.isfile(os.path.join(config, "config.json"))
    return dict(diffusers.AutoModel.load_config(config, subfolder=None if is_own else subfolder))


def _model_class(config: Mapping[str, Any]) -> Any:
    name = config.get("_class_name")
    found = getattr(diffusers, name, None) if isinstance(name, str) else None
    if not (isinstance(found, type) and issubclass(found, diffusers.ModelMixin)):
        raise ValueError(f"config: expected one of diffusers' models as _class_name, got {name!r:.80}")
    return found


def _with_own_names(model: Any, checkpoint: Checkpoint, options: dict[str, Any]) -> Checkpoint:
    name = type(model).__name__
    loadable = single_file_model.SINGLE_FILE_LOADABLE_CLASSES.get(_SAME_CONVERTER.get(name, name))
    if loadable is None or checkpoint.keys() >= model.state_dict().keys():
        return checkpoint
    convert: Any = loadable["checkpoint_mapping_fn"]  # type: ignore[index]
    try:
        return renamed(
            checkpoint, lambda tensors: convert(checkpoint=tensors, config=model.config, **options)
        )
    except (KeyError, IndexError, RuntimeError) as error:
        raise ValueError(f"its tensors are not those of a {name}: {type(error).__name__}: {error}") from None


def _fill(model: Any, checkpoint: Checkpoint, dtype: torch.dtype, precision: Precision) -> None:
    expected = model.state_dict()
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    if missing := expected.keys() - checkpoint.keys():
        raise ValueError(f"a {type(model).__name__} needs the tensor {min(missing)!r}, which is missing")
    for name in sorted(checkpoint.keys() - expected.keys()):
        if not any(re.search(pattern, name) for pattern in ignored):
            raise UnsupportedError(f"a {type(model).__name__} has no use for the tensor {name!r:.200}")
    floats, packed = {}, {}
    for name, wanted in expected.items():
        value, is_precise = (
            checkpoint[name],
            not {*name.split(".")}.isdisjoint(model._keep_in_fp32_modules or ()),
        )
        # A file may leave axes of one entry out.
        if [size for size in value.shape if size != 1] != [size for size in wanted.shape if size != 1]:
            raise ValueError(f"{name}: expected shape {list(wanted.shape)}, got {list(value.shape)}")
        is_linear = type(model.get_submodule(name.rpartition(".")[0])) is nn.Linear
        if isinstance(value, Packed) and is_linear and not is_precise:
            packed[name], floats[name] = value, wanted.to(dtype)
        else:
            values = dequantize(value) if isinstance(value, Packed) else value
            floats[name] = values.reshape(wanted.shape).to(torch.float32 if is_precise else dtype)
    model.load_state_dict(floats, assign=True)
    pack_linears(model, packed, precision=precision)


def _refuse_saving(*arguments: Any, **options: Any) -> None:
    raise NotImplementedError(
        "save_pretrained: diffusers cannot load packed weights, and the GGUF file holds them already"
    )


def _num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    return count_values(model, only_trainable, (nn.Embedding,) if exclude_embeddings else ())


def load_transformer(
    path: Path,
    config: Path | Mapping[str, Any] | None = None,
    *,
    subfolder: str = "transformer",
    device: Device = "cpu",
    dtype: torch.dtype = torch.bfloat16,
    precision: Precision = "fast",
    qkv_layout: str = "stacked",
) -> Any:
    """The transformer of a diffusers pipeline, whose quantized linear layers stay packed.

    `config` gives the model's class and sizes: a repository or a folder, in which it lies under `subfolder`,
    or the settings themselves. Without it, diffusers tells the model by its tensors and downloads the
    settings, as `from_single_file` does. `qkv_layout` is that function's option for MiniMax-H3.
    """
    place, dtype = checked_options("load_transformer", device, dtype, precision)
    path = locate(path, _refuse_other_kinds)
    with GGUFFile(path) as file:
        try:
            _refuse_other_kinds(file)
            checkpoint = _read_checkpoint(file)
            settings = _read_config(config, subfolder, checkpoint)
            with init_empty_weights():
                model = _model_class(settings).from_config(settings)
            _fill(model, _with_own_names(model, checkpoint, {"qkv_layout": qkv_layout}), dtype, precision)
        except ValueError as error:
            kind = UnsupportedError if isinstance(error, UnsupportedError) else ValueError
            raise kind(f"{os.fsdecode(path)}: {str(error).removeprefix(f'{os.fsdecode(path)}: ')}") from None
    fuse_blocks(model)
    model.num_parameters, model.save_pretrained = partial(_num_parameters, model), _refuse_saving
    return model.requires_grad_(False).eval().to(place)
