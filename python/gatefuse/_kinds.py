"""Says what a GGUF file holds, for a loader that was given the wrong kind."""

from collections.abc import Mapping
from typing import Any

from gatefuse import _native
from gatefuse._gguf import GGUFFile

# As the tools that quantize diffusion models name them.
_DIFFUSION = (
    "aura",
    "cosmos",
    "flux",
    "hidream",
    "hyvid",
    "ltxv",
    "lumina2",
    "qwen_image",
    "sd1",
    "sd3",
    "sdxl",
    "wan",
)


def is_language_model(metadata: Mapping[str, Any]) -> bool:
    name = metadata.get("general.architecture")
    return f"{name}.block_count" in metadata and f"{name}.context_length" in metadata


def other_kind(metadata: Mapping[str, Any]) -> str | None:
    """What the file is, and what reads it, unless it is a language model or nothing tells."""
    name = metadata.get("general.architecture")
    if metadata.get("general.type") == "adapter":
        return "an adapter; give it as --lora, beside its model"
    if metadata.get("general.type") == "mmproj" or name == "clip":
        return "the image or sound encoder of a language model"
    if name in _DIFFUSION:
        return f"a diffusion model ({name}); load it with gatefuse.diffusers.load_transformer"
    return None


def kind_of(metadata: Mapping[str, Any]) -> str:
    name = metadata.get("general.architecture")
    shown = repr(name)[:80]
    if is_language_model(metadata) and other_kind(metadata) is None:
        advice = "; run it with gatefuse-llm or load_gguf" if name in _native.architectures() else ""
        return f"a language model ({shown}){advice}"
    return other_kind(metadata) or f"a model of the architecture {shown}"


def refuse_other_kinds(file: GGUFFile) -> None:
    if kind := other_kind(file.metadata):
        raise _native.UnsupportedError(f"{file._path}: expected a language model, got {kind}")
