"""A GGUF file's tokens: what each one spells, and the part that it plays.

Converters often give a token the wrong type, so the well-known ones are recognized by their spelling. The
result is llama.cpp's, since files are made and tried for it.
"""

import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from gatefuse._native import UnsupportedError

Metadata = Mapping[str, Any]

SPACE = "\u2581"  # as SentencePiece writes it


class Kind(IntEnum):
    """The values of tokenizer.ggml.token_type."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# fmt: off
# Files name one end token, while chat models stop at any of these.
_ENDINGS = (
    "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|endoftext|>",
    "<|end_of_text|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "</s>", "<eos>", "<end_of_turn>",
    "<end_of_utterance>", "<turn|>", "<|tool_response>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[",
    f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>",
)
# The tokens for filling in the middle of code, by the role under which a file may name them.
_FILLING = {
    "fim_pre": ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", f"<\uff5cfim{SPACE}begin\uff5c>", "<PRE>",
                f"{SPACE}<PRE>", "<|code_prefix|>", "<|prefix|>"),
    "fim_suf": ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", f"<\uff5cfim{SPACE}hole\uff5c>", "<SUF>",
                f"{SPACE}<SUF>", "<|code_suffix|>", "<|suffix|>"),
    "fim_mid": ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", f"<\uff5cfim{SPACE}end\uff5c>", "<MID>",
                f"{SPACE}<MID>", "<|code_middle|>", "<|middle|>"),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
# fmt: on
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# gpt-oss writes each part of an answer as <|start|>assistant<|channel|>NAME<|message|>TEXT<|end|>.
_CHANNEL_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
# What SentencePiece files mean where they name none.
_USUAL_ROLES = {"unknown": 0, "bos": 1, "eos": 2}
_PREPENDING = "tokenizer.ggml.metaspace.prepend_scheme"


def _byte_spellings() -> dict[int, int]:
    """Byte-level BPE writes each invisible byte as one of the characters from U+0100 on."""
    invisible = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
    return dict(enumerate(invisible, 256))


_BYTE_SPELLINGS = _byte_spellings()


def listed(metadata: Metadata, name: str, kind: type, length: int | None = None) -> list[Any]:
    values = metadata.get(f"tokenizer.ggml.{name}")
    if not isinstance(values, list) or (values and not isinstance(values[0], kind)):
        raise ValueError(f"tokenizer.ggml.{name}: expected a list of {kind.__name__}")
    if length is not None and len(values) != length:
        raise ValueError(f"tokenizer.ggml.{name}: expected {length} entries, got {len(values)}")
    return values


def suppressed_tokens(metadata: Metadata, count: int) -> list[int]:
    """Those of a model's `count` ids that it must never give, such as Gemma 4's ends of images."""
    stored = listed(metadata, "suppress_tokens", int) if "tokenizer.ggml.suppress_tokens" in metadata else []
    return [number for number in stored if 0 <= number < count]


def has_vocabulary(metadata: Metadata) -> bool:
    is_declined = metadata.get("tokenizer.ggml.model") in ("none", "no_vocab")
    return "tokenizer.ggml.tokens" in metadata and not is_declined


class Vocabulary:
    """`ids` has a name for every token: its spelling, or a stand-in where that is taken, empty or no text."""

    def __init__(self, metadata: Metadata) -> None:
        model = metadata.get("tokenizer.ggml.model")
        if model not in ("gpt2", "llama", "gemma4"):
            raise UnsupportedError(
                f"tokenizer.ggml.model: expected 'gpt2', 'llama' or 'gemma4', got {model!r}"
            )
        if model != "llama" and (scheme := metadata.get(_PREPENDING, "never")) != "never":
            raise UnsupportedError(f"{_PREPENDING}: expected 'never', got {scheme!r}")
        self.model: str = model
        self.is_byte_level = self.model == "gpt2"
        self.adds_space = model == "llama" and bool(metadata.get("tokenizer.ggml.add_space_prefix", True))
        self._is_phi3 = bool(re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE))
        self._spellings: list[str] = listed(metadata, "tokens", str)
        self.ids: dict[str, int] = {}
        for number, token in enumerate(self._spellings):
            is_text = token.isascii() or token == token.encode(errors="replace").decode()
            self.ids[token if token and is_text and token not in self.ids else f"[UNUSED {number}]"] = number
        self.names = list(self.ids)
        if len(self.names) != len(self._spellings):
            raise ValueError("tokenizer.ggml.tokens: expected tokens that differ")
        self.kinds: list[int] = [Kind.NORMAL] * len(self.names)
        if "tokenizer.ggml.token_type" in metadata:
            self.kinds = list(listed(metadata, "token_type", int, len(self.names)))

        self.roles = self._named_roles(metadata)
        for role, spellings in _FILLING.items():
            found = [number for number in self._find(spellings) if self.kinds[number] != Kind.UNUSED]
            if found and role not in self.roles:
                self.roles[role], self.kinds[found[0]] = found[0], Kind.CONTROL
        endings = self._find(tuple(token for token in _ENDINGS if not self._goes_on_after(token)))
        has_channels = "<|channel|>" in self.ids and "<|message|>" in self.ids
        self.channel_markers = self._find(_CHANNEL_MARKERS) if has_channels else []
        for number in endings + self.channel_markers:
            self.kinds[number] = Kind.CONTROL
        named = [self.roles[role] for role in _ENDING_ROLES if role in self.roles]
        if self._goes_on_after("<|end|>"):
            named = [number for number in named if self.names[number] != "<|end|>"]
        self.end_tokens = list(dict.fromkeys(named + endings))

    def of_kind(self, *kinds: Kind) -> dict[str, int]:
        return {self.names[number]: number for number, kind in enumerate(self.kinds) if kind in kinds}

    def name_of(self, role: str) -> str | None:
        """The token that has a role, such as "bos" or "padding"."""
        return self.names[self.roles[role]] if role in self.roles else None

    def is_hidden(self, number: int) -> bool:
        """Whether generated text leaves the token out."""
        return self.kinds[number] in (Kind.UNKNOWN, Kind.CONTROL) and number not in self.channel_markers

    def takes_spaces(self, name: str) -> bool:
        """Whether a token that is found whole in a text takes the white space after it along."""
        return self._is_phi3 and name not in ("<unk>", "<s>", "<|endoftext|>")

    def bytes_of(self, number: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        spelling, kind = self._spellings[number], self.kinds[number]
        if kind == Kind.UNUSED:
            return b""
        if kind == Kind.BYTE and (digits := re.fullmatch("<0x([0-9A-Fa-f]{2})>", spelling)):
            return bytes.fromhex(digits[1])
        if kind not in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED):
            if not self.is_byte_level:
                spelling = spelling.replace(SPACE, " ")
            elif max(latin := spelling.translate(_BYTE_SPELLINGS), default="") <= "\xff":
                return latin.encode("latin-1")
        return spelling.encode(errors="surrogateescape")

    def _find(self, spellings: tuple[str, ...]) -> list[int]:
        return [self.ids[spelling] for spelling in spellings if spelling in self.ids]

    def _named_roles(self, metadata: Metadata) -> dict[str, int]:
        usual = _USUAL_ROLES if self.model == "llama" else {}
        roles = {}
        for role in ("bos", "eos", "eot", "eom", "unknown", "padding", *_FILLING):
            number = metadata.get(f"tokenizer.ggml.{role}_token_id", usual.get(role))
            if isinstance(number, int) and 0 <= number < len(self.names):
                roles[role] = number
        return roles

    def _goes_on_after(self, token: str) -> bool:
        """Some families have another use for a token at which the others end."""
        if token == "<|end|>":  # it closes one part of an answer
            return bool(self._find(("<|call|>", "<|calls|>")) and self._find(("<|return|>", "<|flush|>")))
        return token == "</s>" and bool(self._find(("<|tool_response>", "<|plamo:eos|>")))  # it is HTML
