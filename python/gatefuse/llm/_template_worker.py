"""The program that renders chat templates for _template.py: a JSON request a line in, and a reply out.

Jinja's sandbox keeps a template from Python's insides, but not from computing for ever or filling the memory,
which one operator such as `**` can do. So this is a process of its own, with limits that the system enforces.
It does not import gatefuse.
"""

import json
import re
import sys
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import _template_limits as limits
import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

MEMORY_BYTES = 256 << 20
OUTPUT_CHARACTERS = 16 << 20


class _GivenList(list[Any]):
    """One that came with the request."""


def _as_given(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_given(item) for key, item in value.items()}
    return _GivenList(map(_as_given, value)) if isinstance(value, list) else value


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template may change only lists that it made, as Kimi's do for a queue of tool calls."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(
            obj, attr, value
        )


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which no model was trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


@lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    # These tags only mark what training learns from.
    source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", source)
    source = re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source)
    return environment.from_string(source, helpers)


def _reply(request: Mapping[str, Any]) -> dict[str, str]:
    limits.start_timer(request["seconds"])
    try:
        text = _compiled(request["source"]).render(_as_given(request["names"]))
        if len(text) > OUTPUT_CHARACTERS:
            return {"error": f"it writes more than {OUTPUT_CHARACTERS} characters"}
        return {"text": text.encode().decode()}  # refuses half of a surrogate pair
    except MemoryError:
        return {"error": f"it needs more than {MEMORY_BYTES >> 20} MiB of memory"}
    except Exception as error:  # a template can raise anything
        return {"error": str(error)[:500].encode(errors="replace").decode()}
    finally:
        limits.stop_timer()


def main() -> None:
    limits.confine(MEMORY_BYTES)
    while request := json.loads(sys.stdin.buffer.readline() or b"null"):
        sys.stdout.buffer.write(json.dumps(_reply(request), ensure_ascii=False).encode() + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
