"""A model over HTTP, in the dialects of OpenAI and Anthropic."""

from gatefuse import _extras

_extras.require("gatefuse.serve", *_extras.FOR_TEXT, *_extras.FOR_SERVING)

from gatefuse.serve._application import application

__all__ = ["application"]
