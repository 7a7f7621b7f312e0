"""Builds a tokenizer of the `tokenizers` library from a GGUF file's own vocabulary."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from gatefuse._native import UnsupportedError

Metadata = Mapping[str, Any]

# The values of tokenizer.ggml.token_type.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\u2581"
# Files name one end token, while chat models stop at any of these.
_END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>")
# Where these exist, as in gpt-oss, "<|end|>" only closes one part of an answer.
_FINAL_TOKENS = ("<|return|>", "<|call|>")


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word of the vocabulary is not built from merges
    adds_bos: bool = False  # where the file does not say


# The patterns are part of each model's definition.
_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS, _SIGNS = rf"(?i:{_CONTRACTIONS})|{_LEAD}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+"
_MARKED_WORDS = rf"(?i:{_CONTRACTIONS})|{_LEAD}[\p{{L}}\p{{M}}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

# By tokenizer.ggml.pre.
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2": _Splitting((_GPT2,)),
        "refact starcoder smollm": _Splitting((r"\p{N}", _GPT2)),
        "qwen2 deepseek-r1-qwen": _Splitting((rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",)),
        "qwen35": _Splitting((rf"{_MARKED_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",)),
        "gpt-4o": _Splitting(
            (rf"(?:{_CASED_WORDS})(?i:{_CONTRACTIONS})?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}",)
        ),
        "llama3 llama-v3 llama-bpe falcon3": _Splitting(
            (rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",), True, True
        ),
        "tekken": _Splitting((rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",), True, True),
    }.items()
    for name in names.split()
}


def _list(metadata: Metadata, name: str, kind: type, length: int | None = None) -> list[Any]:
    values = metadata.get(f"tokenizer.ggml.{name}")
    if not isinstance(values, list) or (values and not isinstance(values[0], kind)):
        raise ValueError(f"tokenizer.ggml.{name}: expected a list of {kind.__name__}")
    if length is not None and len(values) != length:
        raise ValueError(f"tokenizer.ggml.{name}: expected {length} entries, got {len(values)}")
    return values


def _byte_level(metadata: Metadata, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    name = metadata.get("tokenizer.ggml.pre", "default")
    if not isinstance(name, str) or name not in _SPLITTINGS:
        raise UnsupportedError(f"tokenizer.ggml.pre: expected one of {', '.join(_SPLITTINGS)}, got {name!r}")
    splitting = _SPLITTINGS[name]
    listed = _list(metadata, "merges", str) if "tokenizer.ggml.merges" in metadata else []
    pairs = (merge.partition(" ")[::2] for merge in listed)
    merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.adds_bos


def _sentencepiece(metadata: Metadata, tokens: list[str], ids: dict[str, int], types: list[int]) -> Tokenizer:
    # SentencePiece joins the neighbours that make the piece with the highest score.
    scores = _list(metadata, "scores", float, len(tokens)) if "tokenizer.ggml.scores" in metadata else None
    pieces = [token for token, kind in zip(tokens, types, strict=True) if kind == _NORMAL]
    pieces.sort(key=lambda piece: -scores[ids[piece]] if scores else 0)
    pairs = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids]
    unknown = tokens[types.index(_UNKNOWN)] if _UNKNOWN in types else None
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _distinct_tokens(metadata: Metadata) -> tuple[list[str], dict[str, int]]:
    """Every id needs a text of its own, in valid UTF-8."""
    tokens, ids = _list(metadata, "tokens", str), {}
    for number, token in enumerate(tokens):
        if (
            token in ids
            or not token
            or (not token.isascii() and token != token.encode(errors="replace").decode())
        ):
            token = tokens[number] = f"[UNUSED {number}]"
        ids[token] = number
    return tokens, ids


def has_vocabulary(metadata: Metadata) -> bool:
    return "tokenizer.ggml.tokens" in metadata and metadata.get("tokenizer.ggml.model") not in (
        "none",
        "no_vocab",
    )


def special_token(metadata: Metadata, tokenizer: Tokenizer, role: str) -> str | None:
    """The text of the token that the file names for a role, such as "bos" or "padding"."""
    number = metadata.get(f"tokenizer.ggml.{role}_token_id")
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    return tokenizer.id_to_token(number) if isinstance(number, int) and 0 <= number < size else None


def end_tokens(metadata: Metadata, tokenizer: Tokenizer) -> list[int]:
    """The ids at which generation stops."""
    named = [special_token(metadata, tokenizer, role) for role in ("eos", "eot", "eom")]
    has_parts = all(tokenizer.token_to_id(token) is not None for token in _FINAL_TOKENS)
    tokens = (*named, *_END_TOKENS, *(_FINAL_TOKENS if has_parts else ["<|end|>"]))
    numbers = (tokenizer.token_to_id(token) for token in tokens if token is not None)
    return list(dict.fromkeys(number for number in numbers if number is not None))


def build_tokenizer(metadata: Metadata) -> Tokenizer:
    """Byte-level BPE or SentencePiece, which adds the BOS and EOS that the file asks for."""
    tokens, ids = _distinct_tokens(metadata)
    has_types = "tokenizer.ggml.token_type" in metadata
    types = _list(metadata, "token_type", int, len(tokens)) if has_types else [_NORMAL] * len(tokens)
    model = metadata.get("tokenizer.ggml.model")
    if model == "gpt2":
        tokenizer, adds_bos = _byte_level(metadata, ids)
    elif model == "llama":
        tokenizer, adds_bos = _sentencepiece(metadata, tokens, ids, types), True
    else:
        raise UnsupportedError(f"tokenizer.ggml.model: expected 'gpt2' or 'llama', got {model!r}")
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != _USER_DEFINED)
            for token, kind in zip(tokens, types, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )

    def added(role: str, default: bool) -> list[dict[str, Any]]:
        token = special_token(metadata, tokenizer, role)
        wanted = token is not None and metadata.get(f"tokenizer.ggml.add_{role}_token", default)
        return [{"id": role, "ids": [ids[token]], "tokens": [token]}] if token and wanted else []

    before, after = added("bos", adds_bos), added("eos", False)
    first, second = ([*(t["id"] for t in before), text, *(t["id"] for t in after)] for text in ("$A", "$B"))
    tokenizer.post_processor = processors.TemplateProcessing(first, first + second, before + after)
    return tokenizer
