"""Turns a grammar into the tokens that may come next, with llguidance."""

import re
import threading
from collections.abc import Sequence
from itertools import chain

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from gatefuse import _native
from gatefuse._vocabulary import Kind
from gatefuse.llm._reader import THINKING
from gatefuse.llm._tokenizer import Tokenizer

_SPECIAL = b"\xff"  # llguidance lets no text match a token that begins with it


class _Spellings:
    """A vocabulary as `TokenizerWrapper` wants it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._merger, vocabulary = tokenizer._merger, tokenizer._vocabulary
        self.eos_token_id = min(tokenizer.end_tokens)
        self.tokens = list(map(vocabulary.bytes_of, range(len(tokenizer))))
        names = chain(tokenizer._markers, THINKING, THINKING.values(), vocabulary.of_kind(Kind.UNUSED))
        for number in tokenizer.end_tokens.union(
            vocabulary.ids[name] for name in names if name in vocabulary.ids
        ):
            self.tokens[number] = _SPECIAL + vocabulary.names[number].encode()
        self._of_bytes = {data[0]: number for number, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """For text that the grammar leaves no choice in. The ids must spell it, and not its normal form."""
        ids: list[int] = self._merger.encode(data.decode(errors="replace")).ids
        if b"".join(self.tokens[number] for number in ids) == data:
            return ids
        return [self._of_bytes[byte] for byte in data]


class Masks:
    """It takes about a second to make for a large vocabulary, so a model keeps it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.end_tokens:
            raise ValueError("the file names no end token, so an answer could not end where its JSON does")
        wrapper = TokenizerWrapper(_Spellings(tokenizer))
        self._tokenizer = LLTokenizer(wrapper, eos_token=sorted(tokenizer.end_tokens))

    def matcher(self, grammar: str, name: str, answered: Sequence[int] = ()) -> LLMatcher:
        matcher = LLMatcher(
            self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        matcher.consume_tokens(list(answered))
        if matcher.is_error():
            raise ValueError(f"{name}: the schema cannot be compiled: {_cause(matcher.get_error())}")
        return matcher


def _cause(error: str) -> str:
    """Without the lines of the grammar that llguidance quotes, or the place in them."""
    error = error.replace("Enable 'coerce_one_of' option to approximate oneOf with anyOf", "Use anyOf")
    error = re.sub(r"regex parse error:\n.*?\nerror:", "a pattern is invalid:", error, flags=re.DOTALL)
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error).partition("\n")[0][:500]


def check_schema(text: str) -> None:
    """Refuses a schema before a model is loaded for it."""
    if error := LLMatcher.validate_grammar(f"start: %json {text}"):
        raise ValueError(f"the schema cannot be compiled: {_cause(error)}")


def start_guide(matcher: LLMatcher) -> _native.Guide:
    """Its thread ends when the guide is closed. One per request, so a slow grammar delays no other."""
    guide = _native.Guide()

    def follow() -> None:
        try:
            while True:
                mask = matcher.compute_bitmask()
                if matcher.is_error() or (token := guide.exchange(mask)) is None:
                    return
                matcher.consume_token(token)
        finally:
            guide.close(f"the schema could not be followed: {_cause(matcher.get_error())}")

    threading.Thread(target=follow, name="gatefuse-guide", daemon=True).start()
    return guide
