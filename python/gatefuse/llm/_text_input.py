"""The text that the commands read from files and from standard input."""

import codecs
import contextlib
import io
import re
import sys
from collections.abc import Iterator
from typing import BinaryIO, TextIO, cast

import webencodings

from gatefuse._advice import AdvisedError

STANDARD_INPUT = "-"

_CHUNK_BYTES = 1 << 16
_NO_TEXT = re.compile("\0")
# Little text has one of these, while UTF-16 that is read as UTF-8 has one in most characters.
_MISREAD = re.compile("[\0-\6\16]")
_ADVICE = "name its encoding with $encoding, such as utf-8, utf-16le or cp1252"


def _label(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def standard_input() -> TextIO:
    if sys.stdin is None:
        raise OSError("standard input is closed; open it on a terminal, a file or a pipe")
    return sys.stdin


def _opened(path: str) -> contextlib.AbstractContextManager[BinaryIO]:
    if path != STANDARD_INPUT:
        return open(path, "rb")
    return contextlib.nullcontext(standard_input().buffer)


def _fallback(encoding: str) -> webencodings.Encoding:
    try:
        "\n".encode(encoding)
    except LookupError:
        problem = f"there is no encoding {encoding!r}"
        raise AdvisedError(problem, "$encoding takes Python's names, such as utf-16le or cp1252") from None
    return webencodings.Encoding(encoding, codecs.lookup(encoding))


def _pieces(path: str, encoding: str | None) -> Iterator[str]:
    """The text as it arrives, with "\\n" for any line's end. A byte-order mark overrules the encoding."""
    fallback, no_text = _fallback(encoding or "utf-8"), _NO_TEXT if encoding else _MISREAD
    lines = io.IncrementalNewlineDecoder(None, translate=True)
    with _opened(path) as file:
        chunks = iter(lambda: cast(io.BufferedIOBase, file).read1(_CHUNK_BYTES), b"")
        try:
            for piece in webencodings.iter_decode(chunks, fallback, "strict")[0]:
                if found := no_text.search(piece):
                    problem = f"it holds U+{ord(found[0]):04X}, so it is no text or in another encoding"
                    raise AdvisedError(f"{_label(path)}: {problem}", _ADVICE)
                yield lines.decode(piece)
        except UnicodeError:
            raise AdvisedError(f"{_label(path)}: its encoding is not {fallback.name}", _ADVICE) from None
    yield lines.decode("", final=True)


def _too_long(path: str, what: str, most_bytes: int) -> ValueError:
    return ValueError(f"{_label(path)}: expected {what} of at most {most_bytes} bytes; give it in parts")


def read_text(path: str, encoding: str | None, most_bytes: int) -> str:
    pieces, size = [], 0
    for piece in _pieces(path, encoding):
        pieces.append(piece)
        if (size := size + len(piece.encode())) > most_bytes:
            raise _too_long(path, "a text", most_bytes)
    return "".join(pieces)


def read_lines(path: str, encoding: str | None, most_bytes: int) -> Iterator[str]:
    """Each as soon as it is whole. The limit is that of one line."""
    begun, size = list[str](), 0
    for piece in _pieces(path, encoding):
        *ends, rest = piece.split("\n")
        for end in ends:
            yield "".join([*begun, end])
            begun, size = [], 0
        begun.append(rest)
        if (size := size + len(rest.encode())) > most_bytes:
            raise _too_long(path, "lines", most_bytes)
    yield "".join(begun)
