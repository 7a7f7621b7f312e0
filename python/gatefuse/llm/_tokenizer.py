"""Text to ids and back, as the file's vocabulary and chat template define it."""

import re
import secrets
import string
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from gatefuse import _bpe
from gatefuse._advice import AdvisedError
from gatefuse._chat_formats import stored_template
from gatefuse._gguf import Path, open_gguf
from gatefuse._vocabulary import Kind, Metadata, Vocabulary, has_vocabulary
from gatefuse.llm._history import History, decoded
from gatefuse.llm._messages import Message, TemplateOptions, check_messages, checked_text, with_texts
from gatefuse.llm._template import ChatTemplate
from gatefuse.llm._tools import Tool, Toolset

# The tokenizers library takes 200 bytes of memory for each byte of text, and holds the GIL, for which a
# server's streams wait. So it gets a slice at a time.
_SLICE, _LONGEST_SLICE = 1 << 13, 1 << 17
# No vocabulary joins a letter or a digit to one of these signs after it.
_LAST_SEAM = re.compile(r'.*[^\W_](?=[ \n",\u3002\uff0c])', re.DOTALL)
_BRACKETED = re.compile(r"[<\[◁].+[>\]▷]|\uff5c.+\uff5c", re.DOTALL)
# Those that Gemma has tokens for.
_HTML_TAG = re.compile(
    "</?(a|b|bbox|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|sub|sup"
    "|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
_OF_AN_ANSWER = re.compile(r'think|channel|tool_call|arg_key|arg_value|<\|"\|>', re.IGNORECASE)


def _is_marker(name: str, template: str) -> bool:
    """Whether a user-defined token marks a part of a conversation. The others are words, spaces or HTML."""
    return bool(_BRACKETED.search(name)) and (not _HTML_TAG.fullmatch(name) or name in template)


def _slices(text: str) -> Iterator[str]:
    """They are cut where it changes no token, if there is such a place."""
    start = 0
    while len(text) - start > _SLICE:
        ends = start + _SLICE, start + _LONGEST_SLICE
        seams = (_LAST_SEAM.match(text, start + _SLICE // 2, end) for end in ends)
        end = next((seam.end() for seam in seams if seam), ends[-1])
        if end >= len(text):
            break
        yield text[start:end]
        start = end
    yield text[start:]


def _alternatives(spellings: Iterable[str], depth: int) -> str:
    """They share their first `depth` characters, or each "<" of a text would try Gemma's 6000 spellings."""
    if depth == 0:
        return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    rests = defaultdict(list)
    for spelling in sorted(spellings, key=len, reverse=True):
        rests[spelling[:1]].append(spelling[1:])
    return "|".join(
        first and f"{re.escape(first)}(?:{_alternatives(rest, depth - 1 if len(rest) > 8 else 0)})"
        for first, rest in rests.items()
    )


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Where several begin at one place, it finds the longest."""
    return re.compile(_alternatives(spellings, 16) or "(?!)")


class Tokenizer:
    """A file's BPE or SentencePiece vocabulary. Make one with `from_gguf`."""

    def __init__(self, metadata: Metadata, chat_template: str | None = None) -> None:
        if not has_vocabulary(metadata):
            raise ValueError("the file has no vocabulary")
        self._vocabulary = vocabulary = Vocabulary(metadata)
        self._merger = _bpe.plain_tokenizer(metadata, vocabulary)
        self._source = stored_template(metadata) if chat_template is None else chat_template
        self.bos: int | None = vocabulary.roles.get("bos")
        self.adds_bos: bool = _bpe.wants_bos(metadata, vocabulary)
        self.end_tokens: frozenset[int] = frozenset(vocabulary.end_tokens)

        defined = vocabulary.of_kind(Kind.USER_DEFINED)
        self._whole = vocabulary.of_kind(Kind.UNKNOWN, Kind.CONTROL) | defined
        framing = {self.bos, *self.end_tokens}
        words = {
            name
            for name in defined
            if not _is_marker(name, self._source or "") and defined[name] not in framing
        }
        self._markers = markers = self._whole.keys() - words
        self._any_whole, self._any_defined = _any_of(self._whole), _any_of(defined)
        self._any_marker, self._any_word = _any_of(markers), _any_of(words)
        self._of_an_answer = {name for name in markers & defined.keys() if _OF_AN_ANSWER.search(name)}
        self._any_risk = _any_of(markers | {"<", "[", "◁"})

    @classmethod
    def from_gguf(cls, path: Path, *, chat_template: str | None = None) -> "Tokenizer":
        """`chat_template` is Jinja source or a format's name, in place of the file's."""
        with open_gguf(path) as file:
            return cls(file.metadata, chat_template)

    def __len__(self) -> int:
        return len(self._vocabulary.names)

    @property
    def has_template(self) -> bool:
        return self._source is not None

    def encode(self, text: str, add_bos: bool | None = None, *, control: bool = True) -> list[int]:
        """The ids of a text.

        `add_bos` defaults to what the file asks for, and never adds a second one. Without `control`, a
        spelling such as "<|im_end|>" stays ordinary text.
        """
        return list(self._text_ids(text, add_bos, control))

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        opens_answer: bool = True,
        template_options: TemplateOptions | None = None,
        tools: Sequence[Tool] | None = None,
    ) -> list[int]:
        """The ids of messages with a "role" and a "content", under the file's template.

        `template_options` are further variables of the template. Only the template makes markers: one that a
        message or an option spells stays text. An assistant's message may hold the markers of its own
        thinking and tool calls, where the vocabulary shows those.
        """
        return list(self._chat_ids(messages, opens_answer, template_options, Toolset(tools).offered))

    def decode(self, ids: Iterable[int], *, control: bool = True) -> str:
        """The text of ids. Without `control`, control tokens are left out."""
        ids = [int(number) for number in ids]
        if unknown := [number for number in ids if not 0 <= number < len(self)]:
            raise ValueError(f"ids: expected 0 to {len(self) - 1}, got {unknown[0]}")
        vocabulary = self._vocabulary
        data = b"".join(vocabulary.bytes_of(n) for n in ids if control or not vocabulary.is_hidden(n))
        return data.removeprefix(b" " * vocabulary.adds_space).decode(errors="replace")

    # The rest is lazy, so that a caller can stop at the end of the context.

    def _text_ids(self, text: str, add_bos: bool | None = None, control: bool = True) -> Iterator[int]:
        pattern = self._any_whole if control else self._any_defined
        return self._begun(self._ids(checked_text(text, "text"), pattern), add_bos)

    def _chat_ids(
        self,
        messages: Sequence[Message],
        opens_answer: bool,
        options: TemplateOptions | None,
        tools: Sequence[Tool] = (),
    ) -> Iterator[int]:
        options = {} if options is None else options
        check_messages(messages, options)
        if tools:
            if "tools" in options:
                raise AdvisedError("template_options: the tools are given twice", "keep only $tools")
            check_messages(messages, {**options, "tools": tools})
        # The template sees a stand-in for each marker that a message spells, and for each bracket that could
        # start one once the template has cut something out of the text.
        mark, hidden = secrets.token_hex(4), dict[str, int]()

        def disguised(fields: Mapping[str, Any], kept: Container[str]) -> dict[str, Any]:
            def stand_in(found: re.Match[str]) -> str:
                return found[0] if found[0] in kept else f"{mark}{hidden.setdefault(found[0], len(hidden))}."

            return with_texts(fields, lambda text: self._any_risk.sub(stand_in, text))

        def disguised_message(message: dict[str, Any]) -> dict[str, Any]:
            calls = {"tool_calls": message.pop("tool_calls")} if "tool_calls" in message else {}
            kept = self._of_an_answer if message["role"] == "assistant" else ()
            return disguised(message, kept) | disguised(calls, ())

        safe = [disguised_message(decoded(message)) for message in messages]
        safe, variables = self._history.fitted(safe, disguised({"tools": tools}, ())["tools"])
        rendered = self._template.render(safe, opens_answer, disguised(options, ()) | variables)
        spellings = list(hidden)

        def encoded() -> Iterator[int]:
            for part, is_marker in self._parts(rendered, self._any_marker):
                if is_marker:
                    yield self._whole[part]
                else:
                    text = re.sub(rf"{mark}(\d+)\.", lambda found: spellings[int(found[1])], part)
                    yield from self._ids(text, self._any_word)

        return self._begun(encoded(), None)

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._source is None:
            raise AdvisedError(
                "the file has no chat template", "give one with $chat_template, or use raw prompts"
            )
        names = {f"{role}_token": self._vocabulary.name_of(role) or "" for role in ("bos", "eos")}
        return ChatTemplate(self._source, names)

    @cached_property
    def _history(self) -> History:
        return History(self._template, self._source or "")

    def _parts(self, text: str, pattern: re.Pattern[str]) -> Iterator[tuple[str, bool]]:
        """The tokens that the pattern finds and the text between, each with whether it was found."""
        end, taken = 0, ""
        for found in pattern.finditer(text):
            if between := text[end : found.start()].lstrip(taken):
                yield between, False
            yield found[0], True
            end, taken = found.end(), string.whitespace if self._vocabulary.takes_spaces(found[0]) else ""
        if rest := text[end:].lstrip(taken):
            yield rest, False

    def _ids(self, text: str, whole: re.Pattern[str]) -> Iterator[int]:
        for part, is_whole in self._parts(text, whole):
            if is_whole:
                yield self._whole[part]
                continue
            for piece in _slices(" " + part if self._vocabulary.adds_space else part):
                yield from self._merger.encode(piece).ids

    def _begun(self, ids: Iterator[int], add_bos: bool | None) -> Iterator[int]:
        if self.bos is None or not (self.adds_bos if add_bos is None else add_bos):
            return ids
        first = next(ids, self.bos)
        return chain([self.bos] if first == self.bos else [self.bos, first], ids)
