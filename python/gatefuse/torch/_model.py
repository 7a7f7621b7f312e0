"""Loads a GGUF file as a model of transformers whose weights stay packed."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from gatefuse import _native
from gatefuse._chat_formats import as_jinja, stored_template
from gatefuse._conventions import Conventions
from gatefuse._extras import require
from gatefuse._gguf import GGUFFile, Path, locate
from gatefuse._native import UnsupportedError
from gatefuse._options import Device, Precision
from gatefuse._packed import Packed
from gatefuse._vocabulary import Vocabulary, has_vocabulary
from gatefuse.torch._adapters import refuse_unused_tensors
from gatefuse.torch._configuration import configure, find_counterpart
from gatefuse.torch._filling import Filler
from gatefuse.torch._modules import PackedEmbedding, PackedLinear, checked_options, count_values

# Encoders of images and sound, a classifier and a draft head, which some files carry along.
_BESIDE_THE_MODEL = ("v.", "a.", "mm.", "cls.", "mtp.")


def _num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    return count_values(model, only_trainable, (PackedEmbedding,) if exclude_embeddings else ())


def _save_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
    if not getattr(model, "_hf_peft_config_loaded", False):  # then transformers saves the adapter alone
        raise NotImplementedError(
            "save_pretrained: transformers cannot load packed weights, and the GGUF file holds them already; "
            "save an adapter, or the state_dict"
        )
    return type(model).save_pretrained(model, *arguments, **options)


def _refuse_router_logits(model: Any, arguments: Any, options: dict[str, Any]) -> None:
    if options.get("output_router_logits"):
        raise NotImplementedError(
            f"output_router_logits: transformers records none in {type(model).__name__}"
        )


def _adjust_rotation(rotation: Any, filler: Filler, magnitude: float) -> None:
    kind = "" if hasattr(rotation, "inv_freq") else "full_attention_"
    if not hasattr(rotation, f"{kind}inv_freq"):
        return
    if rotation.config.rope_parameters.get("mscale_all_dim") is None:
        setattr(rotation, f"{kind}attention_scaling", magnitude)
    if filler.has("rope_freqs.weight"):
        divisors = filler.floats("rope_freqs.weight", tuple(getattr(rotation, f"{kind}inv_freq").shape))
        for name in ("inv_freq", "original_inv_freq"):
            getattr(rotation, kind + name).div_(divisors)


def _build_model(
    file: GGUFFile, device: torch.device, dtype: torch.dtype, options: dict[str, Any], attention: str | None
) -> Any:
    from transformers import AutoModelForCausalLM

    is_checked = find_counterpart(file.metadata).needs_engine
    facts = file._contents()[0].model_facts()
    if is_checked:
        _native.plan(file._contents()[0], "cpu", _native.EngineOptions(context=1, sequences=1))
    config = configure(facts, Conventions(file.metadata, file.tensors))
    # On the meta device the dense weights are only shapes.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)  # type: ignore[no-untyped-call]
    filler, body = Filler(file, device, dtype, options), model.model
    if config.tie_word_embeddings:
        model.lm_head = None
    filler.fill(model)
    if config.tie_word_embeddings:
        model.lm_head = PackedLinear(Packed(*body.embed_tokens._arguments()["weight"]), **options)
        model.lm_head.weight = body.embed_tokens.weight
    rotation = body.rotary_emb if hasattr(body, "rotary_emb") else body.pos_emb
    _adjust_rotation(rotation, filler, facts["rope"]["attention_factor"])
    # The engine knows what else a file may hold to no effect, such as layers that only draft.
    unread = [name for name in filler.unread if not is_checked and not name.startswith(_BESIDE_THE_MODEL)]
    if unread:
        raise UnsupportedError(f"the model has no use for the tensor {unread[0]!r}")

    model.num_parameters = partial(_num_parameters, model)
    model.save_pretrained = partial(_save_pretrained, model)
    refuse_unused_tensors(model)
    if "router_logits" not in (body._can_record_outputs or {}):
        model.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)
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
    attn_implementation: str | None = None,
) -> tuple[Any, Any]:
    """A causal language model of transformers whose weights stay packed, and its tokenizer.

    It reads every architecture that `gatefuse.llm` runs. `dtype` is that of the activations and the KV cache:
    by default float32 on the CPU, and bfloat16 on a GPU. The tokenizer is None if the file has no vocabulary,
    or with `tokenizer=False`. `attn_implementation` goes to transformers.
    """
    require("load_gguf", "transformers")
    place, dtype = checked_options("load_gguf", device, dtype, precision)

    def examine(header: GGUFFile) -> None:
        find_counterpart(header.metadata)
        _native.plan(
            header._contents()[0], str(place), _native.EngineOptions(context=1, sequences=1, host_layers=0)
        )
        if tokenizer:
            _build_tokenizer(header.metadata)

    path = locate(path, examine)
    with GGUFFile(path) as file:
        try:
            text, ends = _build_tokenizer(file.metadata) if tokenizer else (None, [])
            options = {"precision": precision, "batch_invariant": batch_invariant}
            model = _build_model(file, place, dtype, options, attn_implementation)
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
