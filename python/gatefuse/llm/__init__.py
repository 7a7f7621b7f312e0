"""Text from a GGUF file: its own tokenizer and chat template, on gatefuse's native decoder."""

from importlib.util import find_spec as _find_spec

if _missing := [name for name in ("huggingface_hub", "jinja2", "tokenizers", "tqdm") if not _find_spec(name)]:
    raise ImportError(
        f"gatefuse.llm needs the extra `llm`; add what it lacks with: pip install {' '.join(_missing)}"
    )

from gatefuse.llm._chat import Chat
from gatefuse.llm._model import Model
from gatefuse.llm._perplexity import perplexity
from gatefuse.llm._reply import Piece, Reply
from gatefuse.llm._tokenizer import Tokenizer

__all__ = ["Chat", "Model", "Piece", "Reply", "Tokenizer", "perplexity"]
