"""Builds tokenizers of the `tokenizers` library from a GGUF file's own vocabulary."""

import re
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from gatefuse._native import UnsupportedError
from gatefuse._vocabulary import SPACE, Kind, Metadata, Vocabulary, listed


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
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"

# By tokenizer.ggml.pre.
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling": _Splitting(
            (_GPT2,)
        ),
        "refact starcoder smollm command-r codeshell exaone minerva-7b mellum2": _Splitting(
            (r"\p{N}", _GPT2)
        ),
        "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open": _Splitting(
            (rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",)
        ),
        "qwen35": _Splitting((rf"{_MARKED_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",)),
        "gpt-4o llama4 kanana2 minimax-m2": _Splitting(
            (rf"(?:{_CASED_WORDS})(?i:{_CONTRACTIONS})?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}",)
        ),
        "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": _Splitting((_LLAMA3,), True, True),
        "dbrx smaug-bpe chatglm-bpe": _Splitting((_LLAMA3,)),
        "glm4 glm5": _Splitting((_LLAMA3,), True),
        "tekken pixtral": _Splitting((rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",), True, True),
    }.items()
    for name in names.split()
}


def _splitting(metadata: Metadata) -> _Splitting:
    name = metadata.get("tokenizer.ggml.pre", "default")
    if not isinstance(name, str) or name not in _SPLITTINGS:
        raise UnsupportedError(f"tokenizer.ggml.pre: expected one of {', '.join(_SPLITTINGS)}, got {name!r}")
    return _SPLITTINGS[name]


def _byte_level(metadata: Metadata, ids: dict[str, int]) -> Tokenizer:
    splitting = _splitting(metadata)
    stored = listed(metadata, "merges", str) if "tokenizer.ggml.merges" in metadata else []
    pairs = (merge.partition(" ")[::2] for merge in stored)
    merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def _sentencepiece(metadata: Metadata, vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    # SentencePiece joins the neighbours that make the piece with the highest score.
    pieces = list(vocabulary.of_kind(Kind.NORMAL))
    if "tokenizer.ggml.scores" in metadata:
        scores = listed(metadata, "scores", float, len(vocabulary.names))
        pieces.sort(key=lambda piece: -scores[ids[piece]])
    pairs = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids]
    unknown = next(iter(vocabulary.of_kind(Kind.UNKNOWN)), None)
    return Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))


def _merger(metadata: Metadata, vocabulary: Vocabulary, ids: dict[str, int], adds_space: bool) -> Tokenizer:
    steps: list[Any] = [normalizers.NFC()] if metadata.get("tokenizer.ggml.normalizer.nfc") else []
    if vocabulary.is_byte_level:
        tokenizer = _byte_level(metadata, ids)
    else:
        tokenizer = _sentencepiece(metadata, vocabulary, ids)
        steps += [normalizers.Prepend(SPACE)] * adds_space + [normalizers.Replace(" ", SPACE)]
    tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


def _decoder(vocabulary: Vocabulary) -> Any:
    steps: list[Any] = []
    if not vocabulary.is_byte_level:
        steps += [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        return decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * vocabulary.adds_space)
    # The byte-level decoder would read the "ü" of a user-defined token as one byte, so it gets the bytes.
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    for name in vocabulary.of_kind(Kind.CONTROL, Kind.USER_DEFINED):
        if decoders.ByteLevel().decode([name]) != name:
            steps.append(decoders.Replace(Regex(rf"\A{re.escape(name)}\z"), spell(name)[0][0]))
    return decoders.Sequence([*steps, decoders.ByteLevel()])


def wants_bos(metadata: Metadata, vocabulary: Vocabulary) -> bool:
    usual = not vocabulary.is_byte_level or _splitting(metadata).adds_bos
    return "bos" in vocabulary.roles and bool(metadata.get("tokenizer.ggml.add_bos_token", usual))


def plain_tokenizer(metadata: Metadata, vocabulary: Vocabulary) -> Tokenizer:
    """For ordinary text. It adds nothing, and no merge of it can make a control token."""
    controls = vocabulary.of_kind(Kind.CONTROL)
    ids = {name: number for name, number in vocabulary.ids.items() if name not in controls}
    return _merger(metadata, vocabulary, ids, adds_space=False)


def whole_tokenizer(metadata: Metadata, vocabulary: Vocabulary) -> Tokenizer:
    """For transformers. It finds special tokens, adds the BOS and EOS that the file asks for, and decodes."""
    tokenizer = _merger(metadata, vocabulary, vocabulary.ids, vocabulary.adds_space)
    tokenizer.decoder = _decoder(vocabulary)
    tokenizer.add_tokens(
        [
            AddedToken(name, normalized=False, special=vocabulary.kinds[number] != Kind.USER_DEFINED)
            for name, number in vocabulary.of_kind(Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED).items()
        ]
    )

    def added(role: str, is_wanted: bool) -> list[dict[str, Any]]:
        name = vocabulary.name_of(role)
        return [{"id": role, "ids": [vocabulary.ids[name]], "tokens": [name]}] if name and is_wanted else []

    before = added("bos", wants_bos(metadata, vocabulary))
    after = added("eos", metadata.get("tokenizer.ggml.add_eos_token", False))
    first, second = ([*(t["id"] for t in before), text, *(t["id"] for t in after)] for text in ("$A", "$B"))
    tokenizer.post_processor = processors.TemplateProcessing(first, first + second, before + after)
    return tokenizer
