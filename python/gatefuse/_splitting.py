"""How each family cuts a text into words, which no merge crosses.

The patterns are part of each model's definition. Where llama.cpp reads one in its own way, so does this.
"""

from typing import NamedTuple

from gatefuse._native import UnsupportedError
from gatefuse._vocabulary import Metadata


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts what the one before left
    whole_words: bool = False  # a word of the vocabulary is not built from merges
    adds_bos: bool = False  # where the file does not say


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_SUFFIX = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS, _SIGNS = rf"{_SUFFIX}|{_LEAD}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+"
_MARKED_WORDS = rf"{_LEAD}[\p{{L}}\p{{M}}]+"
# Only ASCII's letters have a case here.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_THREE_DIGITS = r"\p{N}{1,3}"
_LLAMA3 = rf"{_WORDS}|{_THREE_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}"
_GPT4O = rf"(?:{_CASED_WORDS})(?:{_SUFFIX})?|{_THREE_DIGITS}|{_SIGNS}[\r\n/]*|{_SPACES}"

_HAN = (
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f"
)
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_EASTERN_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b"
    "\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59"
    "\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3"
    "\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124"
    "\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"(?<!\s)\s+\z",  # it looks back, or a run of spaces would be tried from each of them
    _EASTERN_SCRIPTS,
    r"\p{N}+",
)
_DEEPSEEK3 = (
    _THREE_DIGITS,
    _HAN_AND_KANA,
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_KIMI = rf"[{_HAN}]+|{_LEAD}[\p{{L}}&&[^{_HAN}]]+(?:{_SUFFIX})?|{_THREE_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}"
_YOUTU = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f"
    f"\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_HAN_AND_KANA}",
    rf"{_MARKED_WORDS}(?:{_SUFFIX})?|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",
)

# By tokenizer.ggml.pre.
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
        "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling": Splitting(
            (_GPT2,)
        ),
        "refact starcoder smollm command-r codeshell exaone minerva-7b mellum2": Splitting((r"\p{N}", _GPT2)),
        "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open f2llmv2 domyn-edge grok-2 "
        "bailingmoe bailingmoe2 llada-moe": Splitting((rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",)),
        "qwen35": Splitting(
            (rf"{_SUFFIX}|{_MARKED_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",)
        ),
        "seed-coder": Splitting((rf"{_WORDS}|\p{{N}}|{_SIGNS}|{_SPACES}",)),
        "gpt-4o llama4 kanana2 minimax-m2 talkie": Splitting((_GPT4O,)),
        "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": Splitting((_LLAMA3,), True, True),
        "dbrx smaug-bpe chatglm-bpe": Splitting((_LLAMA3,)),
        "glm4 glm5": Splitting((_LLAMA3,), True),
        "tekken pixtral": Splitting((rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",), True, True),
        "deepseek-llm": Splitting(_DEEPSEEK),
        "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN_SCRIPTS, r"\p{N}")),
        "deepseek-v3 hunyuan-dense joyai-llm hy_v4": Splitting(_DEEPSEEK3),
        "kimi-k2": Splitting((_KIMI,)),
        "youtu": Splitting(_YOUTU, True),
    }.items()
    for name in names.split()
}


def splitting_of(metadata: Metadata) -> Splitting:
    name = metadata.get("tokenizer.ggml.pre", "default")
    if not isinstance(name, str) or name not in SPLITTINGS:
        raise UnsupportedError(f"tokenizer.ggml.pre: expected one of {', '.join(SPLITTINGS)}, got {name!r}")
    return SPLITTINGS[name]
