"""gatefuse for diffusers: transformers from GGUF files, whose weights stay packed."""

from gatefuse import _extras

_extras.require("gatefuse.diffusers", "torch", "accelerate", "diffusers")

from gatefuse.diffusers._linear import pack_linears
from gatefuse.diffusers._loading import load_transformer

__all__ = ["load_transformer", "pack_linears"]
