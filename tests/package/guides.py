"""Runs the Python examples of a page of the docs, in order. It needs nothing but what the examples import.

Usage: guides.py PAGE [HEADING], which stops before that heading.
"""

import inspect
import re
import sys
from pathlib import Path


def blocks(text, language):
    return re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_examples(page, end=None):
    """A `print` with a comment must print just that. Gives how many did."""
    guide = page.read_text(encoding="utf-8")
    guide = guide if end is None else guide[: guide.index(f"\n## {end}\n")]
    lines, checked = guide.splitlines(), []

    def checked_print(*values):
        if comment := lines[inspect.currentframe().f_back.f_lineno - 1].partition("  # ")[2]:
            assert " ".join(map(str, values)) == comment
            checked.append(comment)

    names = {"print": checked_print, "__name__": __name__}
    for block in blocks(guide, "python"):
        code = "\n" * guide.count("\n", 0, block.start(1)) + block[1]
        exec(compile(code, page, "exec"), names)
    assert len(checked) == len(re.findall(r"^ *print\(.*  # ", guide, re.MULTILINE))
    return len(checked)


if __name__ == "__main__":
    print(run_examples(Path(sys.argv[1]), *sys.argv[2:]))
