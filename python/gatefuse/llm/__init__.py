"""Text from a GGUF file: its own tokenizer and chat template, on gatefuse's native engine."""

from gatefuse import _extras

_extras.require("gatefuse.llm", *_extras.FOR_TEXT)

from gatefuse.llm._chat import Chat
from gatefuse.llm._model import Model
from gatefuse.llm._perplexity import perplexity
from gatefuse.llm._reader import Piece
from gatefuse.llm._reply import LogProbability, Reply
from gatefuse.llm._requests import Drafts
from gatefuse.llm._tokenizer import Tokenizer
from gatefuse.llm._tools import CallPiece, ToolCall

__all__ = [
    "CallPiece",
    "Chat",
    "Drafts",
    "LogProbability",
    "Model",
    "Piece",
    "Reply",
    "Tokenizer",
    "ToolCall",
    "perplexity",
]
