"""Ends a text before its first stop string."""

from collections.abc import Sequence


class Stops:
    """Passes a text on as it comes, but for an end that may yet turn out to begin a stop string.

    The string that is whole first counts, and of several the longest, so it is no matter how the text is cut.
    """

    def __init__(self, strings: Sequence[str]) -> None:
        self.found: str | None = None
        self._strings = strings
        self._held = ""

    def feed(self, text: str) -> str:
        if not self._strings:
            return text
        if self.found is not None:
            return ""
        text = self._held + text
        places = [(start + len(stop), start) for stop in self._strings if (start := text.find(stop)) >= 0]
        if places:
            end, start = min(places)
            self.found, self._held = text[start:end], ""
        else:
            start = next(start for start in range(len(text) + 1) if self._may_begin(text[start:]))
            self._held = text[start:]
        return text[:start]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_begin(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._strings)
