"""Builds tokenizers of the `tokenizers` library from a GGUF file's own vocabulary."""

import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from gatefuse._splitting import splitting_of
from gatefuse._vocabulary import SPACE, Kind, Metadata, Vocabulary, listed


def _stored_merges(metadata: Metadata, ids: dict[str, int]) -> list[tuple[str, str]]:
    stored = listed(metadata, "merges", str) if "tokenizer.ggml.merges" in metadata else []
    pairs = (merge.partition(" ")[::2] for merge in stored)
    return [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]


def _byte_level(metadata: Metadata, ids: dict[str, int]) -> Tokenizer:
    splitting, merges = splitting_of(metadata), _stored_merges(metadata, ids)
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


def _gemma4(metadata: Metadata, ids: dict[str, int]) -> Tokenizer:
    # SentencePiece's spellings under a list of merges.
    tokenizer = Tokenizer(models.BPE(ids, _stored_merges(metadata, ids), byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return tokenizer


def _merger(metadata: Metadata, vocabulary: Vocabulary, ids: dict[str, int], adds_space: bool) -> Tokenizer:
    steps: list[Any] = [normalizers.NFC()] if metadata.get("tokenizer.ggml.normalizer.nfc") else []
    if vocabulary.is_byte_level:
        tokenizer = _byte_level(metadata, ids)
    else:
        is_gemma4 = vocabulary.model == "gemma4"
        tokenizer = _gemma4(metadata, ids) if is_gemma4 else _sentencepiece(metadata, vocabulary, ids)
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
    usual = not vocabulary.is_byte_level or splitting_of(metadata).adds_bos
    # Early files of Gemma 4 decline a BOS, without which the model fails.
    is_wanted = vocabulary.model == "gemma4" or bool(metadata.get("tokenizer.ggml.add_bos_token", usual))
    return "bos" in vocabulary.roles and is_wanted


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
            AddedToken(
                name,
                normalized=False,
                special=vocabulary.kinds[number] != Kind.USER_DEFINED,
                rstrip=vocabulary.takes_spaces(name),
            )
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
