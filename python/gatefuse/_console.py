"""What gatefuse-llm writes. Answers go to standard output, and all else to standard error."""

import contextlib
import re
import sys
from collections.abc import Iterator

from gatefuse._advice import Advised

# A terminal would obey these, and files and models are not to be obeyed.
_CONTROLS = re.compile("[\0-\10\13-\37\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_DIM, _PLAIN = "\033[2m", "\033[0m"


def inert(text: str) -> str:
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r", ""))


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def described(problem: BaseException | str) -> str:
    """On one line, with flags in place of Python's options."""
    text = problem.text(flag) if isinstance(problem, Advised) else str(problem) or "out of memory"
    return inert(" ".join(text.splitlines()))


class Console:
    def __init__(self) -> None:
        self._waiting: list[str] | None = None  # the notes that came during an answer
        self._is_thinking = False

    def note(self, problem: BaseException | str) -> None:
        if self._waiting is None:
            print(f"[{described(problem)}]", file=sys.stderr, flush=True)
        else:
            self._waiting.append(described(problem))

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Ends the answer's line whatever happens, and keeps notes back until then."""
        self._waiting = []
        try:
            yield
        finally:
            waiting, self._waiting = self._waiting, None
            if self._is_thinking:
                self._set_thinking(False, "")
            print(flush=True)
            for text in waiting:
                self.note(text)

    def write(self, text: str, is_thinking: bool) -> None:
        if is_thinking != self._is_thinking:
            self._set_thinking(is_thinking, "[thinking]" if is_thinking else "\n[end of thinking]")
        file = sys.stderr if is_thinking else sys.stdout
        print(inert(text) if file.isatty() else text, end="", file=file, flush=True)

    def _set_thinking(self, is_thinking: bool, label: str) -> None:
        self._is_thinking = is_thinking
        if sys.stderr.isatty():
            label = _DIM + label if is_thinking else label + _PLAIN
        print(label, file=sys.stderr, flush=True)
