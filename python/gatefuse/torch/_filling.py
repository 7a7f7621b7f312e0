"""Puts a file's tensors into a model of transformers that was made on the meta device."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import nn

from gatefuse._conventions import Conventions, Order, Part, Source
from gatefuse._gguf import GGUFFile
from gatefuse._matmul import dequantize, linear
from gatefuse._moe_layer import MoE, read_layer
from gatefuse._native import UnsupportedError
from gatefuse._packed import FLOAT_FORMATS, Packed
from gatefuse.torch._layers import FixedLinear, FusedRMSNorm, RearrangedLinear, RecordedMoE, ScaledEmbedding
from gatefuse.torch._modules import PackedEmbedding, PackedExperts, PackedLinear, as_floats, mapped

# Their norms multiply by 1 + weight, and the converter stores that sum.
_FROM_ONE = (
    "Gemma3RMSNorm",
    "Qwen3NextRMSNorm",
    "Qwen3_5RMSNorm",
    "Qwen3_5MoeRMSNorm",
    "Qwen4ExpTextRMSNorm",
)
# The engine has these experts only within a whole model, so they come apart. With their activations:
_APART = {"Gemma4TextExperts": "geglu", "Qwen4ExpTextExperts": "swiglu"}
_HASHES = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
    "ngram_heads_offsets": "ple.head_offsets",
}


class Filler:
    """Makes modules of a file's tensors, and notes which were taken."""

    def __init__(
        self, file: GGUFFile, device: torch.device, dtype: torch.dtype, options: dict[str, Any]
    ) -> None:
        self._file = file._contents()[0]
        self._conventions = Conventions(file.metadata, file.tensors)
        self._indices = {name: index for index, name in enumerate(file.tensors)}
        self._device, self._dtype, self._options = device, dtype, options
        self.unread = dict(self._indices)
        self._feed_forward = defaultdict(list)  # the tensors' names, by their layer's
        for name in self._indices:
            self._feed_forward[name.partition(".ffn_")[0].partition(".exp_probs_")[0]].append(name)

    def has(self, name: str) -> bool:
        return name in self._indices

    def _take(self, name: str, shape: tuple[int, ...] | None = None) -> Packed:
        if not self.has(name):
            raise ValueError(f"the tensor {name!r} is missing")
        self.unread.pop(name, None)
        weights = mapped(*self._file.tensor(self._indices[name]))
        if shape is not None and weights.shape != shape:
            raise ValueError(f"{name}: expected shape {list(shape)}, got {list(weights.shape)}")
        return weights

    def _placed(self, name: str, rows: torch.Tensor, order: Order | None = None) -> torch.Tensor:
        copy = rows.to(self._device)
        if order is not None:
            copy = copy[torch.from_numpy(order)]
        if copy.data_ptr() != rows.data_ptr():
            self._file.release(self._indices[name])
        return copy

    def floats(
        self, name: str, shape: tuple[int, ...], order: Order | None = None, rows: slice = slice(None)
    ) -> torch.Tensor:
        """The converter drops axes of one entry."""
        values = self._take(name)
        if values.type not in FLOAT_FORMATS.values():
            raise ValueError(f"{name}: expected floats, got {values.type}")
        stored = as_floats(values)[rows]
        if stored.squeeze().shape != tuple(size for size in shape if size != 1):
            raise ValueError(f"{name}: expected shape {list(shape)}, got {list(stored.shape)}")
        return self._placed(name, stored.reshape(shape), order)

    def _matrix(self, part: Part, shape: tuple[int | None, int], order: Order | None = None) -> Packed:
        name = f"{part.name}.weight"
        weights = self._take(name)
        found = weights[part.rows].shape if len(weights.shape) == 2 else weights.shape
        if found != (expected := (shape[0] or found[0], shape[1])):
            raise ValueError(f"{name}: expected shape {list(expected)}, got {list(found)}")
        try:
            linear(torch.empty(0, shape[1]), weights)
        except UnsupportedError as error:
            raise UnsupportedError(str(error).replace("linear: w", name, 1)) from None
        return Packed(self._placed(name, weights.data[part.rows], order), weights.type)

    def _scale(self, name: str, size: int = 1) -> torch.Tensor | None:
        self.unread.pop(f"{name}.input_scale", None)  # the kernels choose their own scale for activations
        scale = self.floats(f"{name}.scale", (size,)) if self.has(f"{name}.scale") else None
        if scale is not None and not scale.isfinite().all():
            raise ValueError(f"{name}.scale holds NaN or an infinity, so the file is damaged")
        return scale

    def _bias(self, part: Part, size: int, order: Order | None = None) -> torch.Tensor | None:
        name = f"{part.name}.bias"
        return self.floats(name, (size,), order, part.rows).to(self._dtype) if self.has(name) else None

    def _linear(self, source: Source, dense: nn.Linear) -> PackedLinear:
        is_one = len(source.parts) == 1
        order = source.rows if is_one else None
        arguments = dict(self._options)
        for part, (name, number) in zip(source.parts, (("weight", ""), ("w2", "2")), strict=False):
            matrix = self._matrix(part, (dense.out_features if is_one else None, dense.in_features), order)
            bias = self._bias(part, matrix.shape[0], order)
            arguments |= {
                name: matrix,
                f"bias{number}": bias,
                f"weight_scale{number}": self._scale(part.name),
            }
        if is_one and source.columns is None:
            return PackedLinear(**arguments)
        orders = (
            None if source.columns is None else np.argsort(source.columns),
            None if is_one else source.rows,
        )
        inputs, outputs = (None if one is None else torch.from_numpy(one).to(self._device) for one in orders)
        return RearrangedLinear(arguments, inputs, outputs)

    def _beside_experts(self, name: str, dense: nn.Linear) -> FixedLinear:
        part, shape = self._source(name).parts[0], (dense.out_features, dense.in_features)
        if name.endswith("shared_expert_gate"):  # which the file holds as a vector
            return FixedLinear({"weight": self.floats(f"{part.name}.weight", shape), "precision": "exact"})
        if name.endswith("router.proj"):  # whose `scale` is another tensor
            return FixedLinear({"weight": self._matrix(part, shape), "precision": "exact"})
        weights = {"weight": self._matrix(part, shape), "weight_scale": self._scale(part.name)}
        return FixedLinear(weights | self._options)

    def _latent_heads(self, prefix: str, dense: nn.Linear) -> nn.Linear:
        """The file has the keys' half transposed, which blocks of values do not allow to undo."""
        keys, values = (dequantize(self._take(f"{prefix}{part}_b.weight")) for part in "kv")
        weight = torch.cat([keys.mT, values], dim=1).flatten(0, 1).to(self._device, self._dtype)
        dense.weight = nn.Parameter(weight, requires_grad=False)
        return dense

    def _embedding(self, source: Source, dense: Any) -> PackedEmbedding:
        part = source.parts[0]
        weights = self._matrix(part, (None, dense.embedding_dim))
        scale = getattr(dense, "scalar_embed_scale", 1.0)
        if part.name != "token_embd" and (stored := self._scale(part.name)) is not None:
            scale *= stored.item()
        return (
            PackedEmbedding(weights, dtype=self._dtype)
            if scale == 1
            else ScaledEmbedding(weights, scale, self._dtype)
        )

    def _moe(self, layer: int, dense: nn.Module) -> RecordedMoE:
        """Reading the layer checks all of its tensors, and refuses any that it does not know."""
        arguments = read_layer(self._file, layer, mapped)[0]
        router = dense.get_submodule("gate" if hasattr(dense, "gate") else "router")
        module = RecordedMoE(MoE._of(arguments | self._options), router, type(dense).__name__ == "GptOssMLP")
        module.to(self._device, self._dtype)
        for name in filter(self.unread.__contains__, self._feed_forward[f"blk.{layer}"]):
            if self._device.type != "cpu":
                self._file.release(self.unread[name])
            del self.unread[name]
        return module

    def _experts(self, layer: int, dense: Any) -> PackedExperts:
        """For a layer whose router stays a module of transformers."""
        arguments: dict[str, Any] = {"activation": _APART[type(dense).__name__], **self._options}
        for bank in (
            ("gate_up", "down")
            if self.has(f"blk.{layer}.ffn_gate_up_exps.weight")
            else ("gate", "up", "down")
        ):
            name = f"blk.{layer}.ffn_{bank}_exps"
            stored = self._take(f"{name}.weight")
            parts = bank.split("_")
            scale = self._scale(name, dense.num_experts)
            for part, data in zip(
                parts, self._placed(f"{name}.weight", stored.data).chunk(len(parts), 1), strict=True
            ):
                arguments |= {part: Packed(data, stored.type), f"{part}_scale": scale}
        return PackedExperts(**arguments)

    def _source(self, name: str) -> Source:
        if (source := self._conventions.source(name)) is None:
            raise UnsupportedError(f"transformers has a {name}, which no GGUF file holds")
        return source

    def _value(self, owner: str, module: nn.Module, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name in _HASHES:
            return torch.tensor(self._conventions.key(_HASHES[name])[: shape[0]], device=self._device)
        source = (
            None
            if name == "per_expert_scale"
            else self._source(owner if name == "weight" else f"{owner}.{name}")
        )
        # The experts themselves apply their scales.
        if source is None or (name == "layer_scalar" and not self.has(source.parts[0].name)):
            return torch.ones(shape, device=self._device, dtype=self._dtype)
        values = self.floats(
            source.parts[0].name + (".weight" if name == "weight" else ""), shape, source.rows
        )
        if name == "A_log":
            values = values.neg().log()
        return (values.float() - 1 if type(module).__name__ in _FROM_ONE else values).to(self._dtype)

    def _replacement(self, name: str, module: Any, layer: int) -> nn.Module | None:
        kind = type(module).__name__
        if isinstance(module, nn.Embedding):
            return self._embedding(self._source(name), module)
        if name.endswith("kv_b_proj") and self.has(f"blk.{layer}.attn_k_b.weight"):
            return self._latent_heads(f"blk.{layer}.attn_", module)
        if isinstance(module, nn.Linear) and (name.endswith("router.proj") or ".shared_expert" in name):
            return self._beside_experts(name, module)
        if isinstance(module, nn.Linear):
            return self._linear(self._source(name), module)
        if kind in _APART:
            return self._experts(layer, module)
        if hasattr(module, "experts") and type(module.experts).__name__ not in _APART:
            return self._moe(layer, module)
        if kind.endswith("RotaryEmbedding"):
            return type(module)(module.config).to(self._device)  # type: ignore[no-any-return]
        if kind.endswith("RMSNorm") and hasattr(module, "weight") and not getattr(module, "group_size", None):
            eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
            return FusedRMSNorm(
                self._value(name, module, "weight", module.weight.shape), eps, kind in _FROM_ONE
            )
        return None

    def fill(self, module: nn.Module, name: str = "", layer: int = -1) -> None:
        """Replaces all that the module holds."""
        for own, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            values = self._value(name, module, own, tuple(tensor.shape))
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(module, own, nn.Parameter(values, requires_grad=False) if is_parameter else values)
        # A layer of experts takes all tensors that are named after it, so the norms must come first.
        for own, child in sorted(module.named_children(), key=lambda pair: "norm" not in pair[0]):
            path, number = f"{name}.{own}".lstrip("."), int(own) if name.endswith("layers") else layer
            # Beforehand, since a replacement empties the router that it keeps.
            parts = tuple(part for part, _ in (*child.named_modules(), *child.named_parameters()) if part)
            if (replacement := self._replacement(path, child, number)) is None:
                self.fill(child, path, number)
                continue
            if isinstance(replacement, RecordedMoE | PackedExperts):
                replacement.replaced = parts
            setattr(module, own, replacement)
