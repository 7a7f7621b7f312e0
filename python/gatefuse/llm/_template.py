"""Runs a file's chat template, which is a program from a stranger, in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

Message = Mapping[str, str]


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which no model was trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


class ChatTemplate:
    def __init__(self, source: str, names: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        # These tags only mark what training learns from.
        source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source)
        try:
            self._template = environment.from_string(source, {**helpers, **names})
        except (jinja2.TemplateError, RecursionError) as error:
            raise ValueError(f"tokenizer.chat_template: {error}") from None

    def render(self, messages: Sequence[Message], opens_answer: bool) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=opens_answer)
        except Exception as error:  # a template can raise anything
            raise ValueError(f"tokenizer.chat_template: {error}") from None
