"""Errors and warnings that say what to do next, in terms of Python's options or of the command's flags."""

import warnings
from collections.abc import Callable
from string import Template


class Advised(Exception):
    """In `advice`, $name stands for an option."""

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem, advice)

    def text(self, spell: Callable[[str], str]) -> str:
        problem, advice = self.args
        return f"{problem}; {Template.pattern.sub(lambda found: spell(found['named']), advice)}"

    def __str__(self) -> str:
        return self.text("`{}=`".format)


class AdvisedError(Advised, ValueError):
    pass


class AdvisedWarning(Advised, UserWarning):
    pass


def warn(problem: str, advice: str, stacklevel: int = 2) -> None:
    """`stacklevel` counts as for warnings.warn."""
    warnings.warn(AdvisedWarning(problem, advice), stacklevel=stacklevel + 1)
