"""Replays the fixtures of PyPI's canitoolcall through gatefuse's reader, and lets its checks judge them.

Each family's markers are tokens, and every other byte is a token of its own. It fails below 95%.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from functools import cache

from canitoolcall.checks import case_status, run_checks
from canitoolcall.fixtures import Fixture, load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status
from tokenizers.pre_tokenizers import ByteLevel

from gatefuse.llm import CallPiece, Tokenizer
from gatefuse.llm._call_formats import FORMATS
from gatefuse.llm._call_reader import CallReader
from gatefuse.llm._reader import AnyPiece
from gatefuse.llm._tools import Toolset

FAMILIES = load_families()
LEAST_SHARE = 0.95
# The fixtures have no templates, so the format is that of the first entry that is part of the model's name.
MODELS = {
    "DeepSeek-V3-": "deepseek-v3",
    "DeepSeek-V3.1": "deepseek-v3.1",
    "DeepSeek-V3.2": "deepseek-v3.2",
    "DeepSeek-V4-": "deepseek-v4",
    "DeepSeek-V4.1": "deepseek-v4.1",
    "gemma-4": "gemma",
    "GLM": "glm",
    "gpt-oss": "gpt-oss",
    "Kimi-K2": "kimi",
    "Llama-3": "llama-json",
    "Llama-4": "llama-python",
    "Mistral-7B": "mistral-list",
    "mistralai": "mistral",
    "Qwen3-Coder": "qwen-xml",
    "Qwen3.": "qwen-xml",
    "Qwen3-": "hermes",
}
SPELLED = ("<function=", "</function>", "<parameter=", "</parameter>")


@cache
def tokenizer_of(family: str) -> Tokenizer:
    plain, markers = (
        sorted(ByteLevel.alphabet()),
        [one for one in FAMILIES[family].markers if one not in SPELLED],
    )
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*plain, "ab", *markers],
        "token_type": [1] * (len(plain) + 1) + [4] * len(markers),
        "merges": ["a b"],
    }
    return Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


def result_of(pieces: Iterable[AnyPiece], is_streamed: bool) -> ParseResult:
    """A client of a stream has every call that was begun, and any other has those that are whole."""
    texts, calls = {False: "", True: ""}, dict[int, CallPiece]()
    for piece in pieces:
        texts[piece.thinking] += piece.text
        if isinstance(piece, CallPiece):
            before = calls[piece.index].arguments if piece.index in calls else ""
            calls[piece.index] = piece._replace(arguments=before + piece.arguments)
    made = [ParsedToolCall(one.name, one.arguments) for one in calls.values() if one.is_last or is_streamed]
    return ParseResult(texts[False], texts[True], tuple(made))


def judged(fixture: Fixture, form: str) -> tuple[Status, str]:
    tokenizer, family = tokenizer_of(fixture.family), FAMILIES[fixture.family]
    prompt = fixture.generation_prompt
    if prompt is None:
        model = next(one for one in family.reference_models if one.repo == fixture.models[0])
        prompt = model.default_generation_prompt or ""
    reader = CallReader(tokenizer, tokenizer.encode(prompt), FORMATS[form], Toolset(fixture.tools), False)
    pieces = [piece for number in tokenizer.encode(fixture.raw_output) for piece in reader.feed(number)]
    pieces += reader.finish()
    rows = run_checks(
        fixture, family, Observation(result_of(pieces, False), {"token": result_of(pieces, True)})
    )
    return case_status(rows), next((str(row.detail) for row in rows if row.status is Status.FAIL), "")


def main() -> int:
    counts = Counter[tuple[str, Status | None]]()
    for fixture in load_fixtures():
        form = next((form for part, form in MODELS.items() if part in fixture.models[0]), None)
        status, detail = judged(fixture, form) if form else (None, "")
        counts.update([(fixture.family, status), ("all", status)])
        if detail:
            print(f"{fixture.id}: {detail}")
    statuses = (Status.PASS, Status.SOFT_PASS, Status.FAIL, Status.ERROR, None)
    print("family, passed, passed but for white space, failed, errors, in an unknown format")
    for family in (*FAMILIES, "all"):
        print(family, *(counts[family, status] for status in statuses), sep=", ")
    passed, total = (sum(counts["all", status] for status in statuses[:end]) for end in (2, 4))
    print(f"{passed} of {total} pass, which is {passed / total:.1%}")
    return int(passed < LEAST_SHARE * total)


if __name__ == "__main__":
    sys.exit(main())
