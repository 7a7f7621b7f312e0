"""Loads a GGUF file as a model of transformers whose weights stay packed."""

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from gatefuse import _native
from gatefuse._chat_formats import as_jinja, stored_template
from gatefuse._extras import require
from gatefuse._gguf import GGUFFile, Path, locate
from gatefuse._matmul import linear
from gatefuse._moe_layer import MoE, read_layer
from gatefuse._native import UnsupportedError
from gatefuse._options import Device, Precision
from gatefuse._packed import FLOAT_FORMATS, Packed
from gatefuse._torch_ops.dispatch import run
from gatefuse._vocabulary import Vocabulary, has_vocabulary
from gatefuse.torch._configuration import Counterpart, configure, find_counterpart
from gatefuse.torch._modules import (
    PackedEmbedding,
    PackedLinear,
    PackedMoE,
    as_floats,
    as_rows,
    mapped,
    usable,
)

_ATTENTION = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output"}
_DENSE = {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"}


class FusedRMSNorm(nn.Module):
    """One kernel, where the norm of transformers takes eight."""

    def __init__(self, weight: torch.Tensor, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.variance_epsilon = eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = as_rows(x)
        arguments = {"x": rows, "weight": self.weight, "eps": self.variance_epsilon}
        result: torch.Tensor = run("residual_norm", rows, arguments)
        return result.view(x.shape)


class _Loader:
    """Makes modules of a file's tensors, and notes which were taken."""

    def __init__(
        self, file: GGUFFile, device: torch.device, dtype: torch.dtype, options: dict[str, Any]
    ) -> None:
        self._file = file._contents()[0]
        self._indices = {name: index for index, name in enumerate(file.tensors)}
        self._device, self._dtype, self._options = device, dtype, options
        self.unread = dict(self._indices)
        self._feed_forward = defaultdict(list)  # the tensors' names, by their layer's
        for name in self._indices:
            self._feed_forward[name.partition(".ffn_")[0]].append(name)

    def has(self, name: str) -> bool:
        return name in self._indices

    def _take(self, name: str, shape: tuple[int, ...]) -> Packed:
        if not self.has(name):
            raise ValueError(f"the tensor {name!r} is missing")
        self.unread.pop(name, None)
        weights = mapped(*self._file.tensor(self._indices[name]))
        if weights.shape != shape:
            raise ValueError(f"{name}: expected shape {list(shape)}, got {list(weights.shape)}")
        return weights

    def _placed(self, name: str, rows: torch.Tensor, heads: int) -> torch.Tensor:
        """The rows on the device, with those of each of `heads` heads in the order for rotating halves."""
        copy = rows.to(self._device)
        if heads:
            copy = torch.unflatten(copy, 0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        if copy.data_ptr() != rows.data_ptr():
            self._file.release(self._indices[name])
        return copy

    def floats(self, name: str, size: int, heads: int = 0) -> torch.Tensor:
        values = self._take(name, (size,))
        if values.type not in FLOAT_FORMATS.values():
            raise ValueError(f"{name}: expected floats, got {values.type}")
        return self._placed(name, as_floats(values), heads)

    def matrix(self, name: str, shape: tuple[int, ...], heads: int = 0) -> Packed:
        weights = self._take(name, shape)
        try:
            linear(torch.empty(0, shape[1]), weights)
        except UnsupportedError as error:
            raise UnsupportedError(str(error).replace("linear: w", name, 1)) from None
        return Packed(self._placed(name, weights.data, heads), weights.type)

    def linear(self, name: str, dense: nn.Linear, heads: int = 0) -> PackedLinear:
        weights = self.matrix(f"{name}.weight", (dense.out_features, dense.in_features), heads)
        bias = None
        if dense.bias is not None or self.has(f"{name}.bias"):
            bias = self.floats(f"{name}.bias", dense.out_features, heads).to(self._dtype)
        scale = self.floats(f"{name}.scale", 1) if self.has(f"{name}.scale") else None
        if scale is not None and not scale.isfinite().all():
            raise ValueError(f"{name}.scale holds NaN or an infinity, so the file is damaged")
        self.unread.pop(f"{name}.input_scale", None)  # the kernels choose their own scale for activations
        return PackedLinear(weights, bias, weight_scale=scale, **self._options)

    def norm(self, name: str, dense: Any) -> FusedRMSNorm:
        weight = self.floats(f"{name}.weight", len(dense.weight))
        return FusedRMSNorm(weight.to(self._dtype), dense.variance_epsilon)

    def moe(self, layer: int) -> PackedMoE:
        """Reading the layer checks all of its tensors, and refuses any that it does not know."""
        arguments = read_layer(self._file, layer, mapped)[0]
        module = PackedMoE(MoE._of(arguments | self._options)).to(self._device, self._dtype)
        for name in filter(self.unread.__contains__, self._feed_forward[f"blk.{layer}"]):
            if self._device.type != "cpu":
                self._file.release(self.unread[name])
            del self.unread[name]
        return module


def _fill_layer(loader: _Loader, counterpart: Counterpart, config: Any, layer: Any, number: int) -> None:
    prefix, attention = f"blk.{number}.", layer.self_attn
    layer.input_layernorm = loader.norm(prefix + "attn_norm", layer.input_layernorm)
    layer.post_attention_layernorm = loader.norm(prefix + "ffn_norm", layer.post_attention_layernorm)
    rotated = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for own, name in _ATTENTION.items():
        heads = rotated.get(own, 0) if counterpart.interleaved else 0
        setattr(attention, own, loader.linear(prefix + name, getattr(attention, own), heads))
    for own in ("q_norm", "k_norm"):
        if hasattr(attention, own):
            setattr(attention, own, loader.norm(f"{prefix}attn_{own}", getattr(attention, own)))
    if hasattr(config, "num_experts_per_tok"):
        setattr(layer, counterpart.feed_forward, loader.moe(number))
        return
    for own, name in _DENSE.items():
        setattr(layer.mlp, own, loader.linear(prefix + name, getattr(layer.mlp, own)))


def _build_model(file: GGUFFile, device: torch.device, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    from transformers import AutoModelForCausalLM

    architecture = file.metadata.get("general.architecture")
    counterpart = find_counterpart(architecture)
    facts = file._contents()[0].model_facts()
    config = configure(str(architecture), facts)
    loader = _Loader(file, device, dtype, options)
    # On the meta device the dense weights are only shapes.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)  # type: ignore[no-untyped-call]
    body = model.model
    for number, layer in enumerate(body.layers):
        _fill_layer(loader, counterpart, config, layer, number)
    body.norm = loader.norm("output_norm", body.norm)
    embedding = loader.matrix("token_embd.weight", (config.vocab_size, config.hidden_size))
    body.embed_tokens = PackedEmbedding(embedding, dtype=dtype)
    if config.tie_word_embeddings:
        model.lm_head = PackedLinear(embedding, **options)
        model.lm_head.weight = body.embed_tokens.weight
    else:
        model.lm_head = loader.linear("output", model.lm_head)
    body.rotary_emb = type(body.rotary_emb)(model.config).to(device)
    body.rotary_emb.attention_scaling = facts["rope"]["attention_factor"]
    if loader.has("rope_freqs.weight"):
        factors = loader.floats("rope_freqs.weight", config.head_dim // 2)
        body.rotary_emb.inv_freq /= factors
        body.rotary_emb.original_inv_freq /= factors
    if loader.unread:
        raise UnsupportedError(f"the model has no use for the tensor {next(iter(loader.unread))!r}")
    return model.eval()


def _build_tokenizer(metadata: Mapping[str, Any]) -> tuple[Any, list[int]]:
    """The tokenizer and the ids that end a text."""
    from transformers import TokenizersBackend

    from gatefuse._bpe import whole_tokenizer

    if not has_vocabulary(metadata):
        return None, []
    vocabulary = Vocabulary(metadata)
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    tokens = {f"{own}_token": vocabulary.name_of(role) for own, role in roles.items()}
    tokens["pad_token"] = tokens["pad_token"] or tokens["eos_token"]
    try:
        template = as_jinja(stored_template(metadata) or "") or None
    except UnsupportedError:
        template = None  # transformers then asks for one, if it is ever needed
    tokenizer = TokenizersBackend(  # type: ignore[no-untyped-call]
        tokenizer_object=whole_tokenizer(metadata, vocabulary),
        chat_template=template,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
        **tokens,
    )
    return tokenizer, vocabulary.end_tokens


def load_gguf(
    path: Path,
    device: Device = "cpu",
    *,
    dtype: torch.dtype | None = None,
    precision: Precision = "fast",
    batch_invariant: bool = False,
    tokenizer: bool = True,
) -> tuple[Any, Any]:
    """A causal language model of transformers whose weights stay packed, and its tokenizer.

    It reads Qwen3-MoE, Qwen2-MoE, Mixtral, Llama and Granite MoE. `dtype` is that of the activations and the
    KV cache: by default float32 on the CPU, and bfloat16 on a GPU. The tokenizer is None if the file has no
    vocabulary, or with `tokenizer=False`.
    """
    require("load_gguf", "transformers")
    place = usable(device)
    if dtype is None:
        dtype = torch.float32 if place.type == "cpu" else torch.bfloat16
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"load_gguf: dtype: expected torch.float32, float16 or bfloat16, got {dtype!r}")
    if precision not in ("fast", "exact"):
        raise ValueError(f"load_gguf: precision: expected 'fast' or 'exact', got {precision!r}")

    def examine(header: GGUFFile) -> None:
        find_counterpart(header.metadata.get("general.architecture"))
        smallest = _native.EngineOptions(context=1, sequences=1, host_layers=0)
        _native.plan(header._contents()[0], str(place), smallest)
        if tokenizer:
            _build_tokenizer(header.metadata)

    path = locate(path, examine)
    with GGUFFile(path) as file:
        try:
            text, ends = _build_tokenizer(file.metadata) if tokenizer else (None, [])
            model = _build_model(
                file, place, dtype, {"precision": precision, "batch_invariant": batch_invariant}
            )
        except ValueError as error:
            if str(error).startswith(os.fsdecode(path)):
                raise
            kind = UnsupportedError if isinstance(error, UnsupportedError) else ValueError
            raise kind(f"{os.fsdecode(path)}: {error}") from None
    if text is not None:
        model.generation_config.update(
            bos_token_id=text.bos_token_id, eos_token_id=ends or None, pad_token_id=text.pad_token_id
        )
    return model, text
