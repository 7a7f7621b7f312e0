"""Text to ids and back, as the file's vocabulary and chat template define it."""

import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from tokenizers.decoders import DecodeStream

from gatefuse import _vocabulary
from gatefuse._gguf import Path, open_gguf
from gatefuse.llm._hub import locate
from gatefuse.llm._template import ChatTemplate, Message


def _checked(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{name}: expected a string, got {type(text).__name__}")
    if broken := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{name}: expected Unicode text, got a byte that is no UTF-8 at {broken.start()}")
    return text


class Tokenizer:
    """A file's byte-level BPE or SentencePiece vocabulary. Make one with `from_gguf`."""

    def __init__(self, metadata: _vocabulary.Metadata) -> None:
        if not _vocabulary.has_vocabulary(metadata):
            raise ValueError("the file has no vocabulary")
        self._words = words = _vocabulary.build_tokenizer(metadata)
        added = words.get_added_tokens_decoder()
        self._controls = {token.content: number for number, token in added.items() if token.special}
        spellings = sorted(self._controls, key=len, reverse=True)
        self._control_pattern = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        words.encode_special_tokens = True  # as text: control tokens are found by the pattern alone

        roles = {role: _vocabulary.special_token(metadata, words, role) for role in ("bos", "eos")}
        self._names = {f"{role}_token": token or "" for role, token in roles.items()}
        self._source = metadata.get("tokenizer.chat_template")
        self.bos: int | None = None if roles["bos"] is None else words.token_to_id(roles["bos"])
        self.adds_bos: bool = words.encode("").ids[:1] == [self.bos]
        self.end_tokens: frozenset[int] = frozenset(_vocabulary.end_tokens(metadata, words))

    @classmethod
    def from_gguf(cls, path: Path) -> "Tokenizer":
        """From a GGUF file, or from `hf:OWNER/REPO[:QUANT]`."""
        with open_gguf(locate(path)) as file:
            return cls(file.metadata)

    def __len__(self) -> int:
        return int(self._words.get_vocab_size())

    @property
    def has_template(self) -> bool:
        return isinstance(self._source, str)

    def encode(self, text: str, add_bos: bool | None = None, *, control: bool = True) -> list[int]:
        """The ids of a text.

        `add_bos` defaults to what the file asks for, and never adds a second one. Without `control`, a
        spelling such as "<|im_end|>" stays ordinary text.
        """
        text = _checked(text, "text")
        ids = self._with_controls(text, str) if control else self._plain(text)
        return self._begun(ids, add_bos)

    def encode_chat(self, messages: Sequence[Message], *, opens_answer: bool = True) -> list[int]:
        """The ids of messages with a "role" and a "content", under the file's template.

        Only the template can make control tokens: one that a message spells stays text.
        """
        mark = secrets.token_hex(8)
        spellings = list(self._controls)

        def hidden(text: str) -> str:
            return self._control_pattern.sub(lambda found: f"{mark}{spellings.index(found[0])}{mark}", text)

        def restored(text: str) -> str:
            return re.sub(rf"{mark}(\d+?){mark}", lambda found: spellings[int(found[1])], text)

        safe = [{key: hidden(_checked(value, key)) for key, value in one.items()} for one in messages]
        return self._begun(self._with_controls(self._template.render(safe, opens_answer), restored), None)

    def decode(self, ids: Iterable[int], *, control: bool = True) -> str:
        """The text of ids. Without `control`, control tokens are left out."""
        ids = [int(number) for number in ids]
        if unknown := [number for number in ids if not 0 <= number < len(self)]:
            raise ValueError(f"ids: expected 0 to {len(self) - 1}, got {unknown[0]}")
        return str(self._words.decode(ids, skip_special_tokens=not control))

    def _decoding(self, before: Sequence[int], shown: Iterable[str]) -> Callable[[int], str]:
        """Gives the text that each further id completes. Only the control tokens in `shown` have any."""
        controls = dict.fromkeys(self._controls.values(), "")
        controls.update({self._controls[text]: text for text in shown if text in self._controls})
        # SentencePiece drops a space at the very start, so a continuation must not look like one.
        is_continued = bool(before) and before[-1] not in controls
        stream = DecodeStream(self._plain("a") if is_continued else [], skip_special_tokens=False)

        def step(number: int) -> str:
            return controls[number] if number in controls else stream.step(self._words, number) or ""

        return step

    @cached_property
    def _template(self) -> ChatTemplate:
        if not isinstance(self._source, str):
            raise ValueError("the file has no chat template, so it takes only raw prompts")
        return ChatTemplate(self._source, self._names)

    def _plain(self, text: str) -> list[int]:
        return list(self._words.encode(text, add_special_tokens=False).ids) if text else []

    def _with_controls(self, text: str, restored: Callable[[str], str]) -> list[int]:
        ids = []
        for index, part in enumerate(self._control_pattern.split(text)):
            ids += [self._controls[part]] if index % 2 else self._plain(restored(part))
        return ids

    def _begun(self, ids: list[int], add_bos: bool | None) -> list[int]:
        wanted = self.adds_bos if add_bos is None else add_bos
        return [self.bos, *ids] if wanted and self.bos is not None and ids[:1] != [self.bos] else ids
