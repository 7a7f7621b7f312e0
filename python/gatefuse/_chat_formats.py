"""A file's chat template. Some files hold only the name of a format, which llama.cpp then supplies."""

import re

from gatefuse._native import UnsupportedError
from gatefuse._vocabulary import Metadata


def _template(system: str, user: str, assistant: str, opening: str = "") -> str:
    """Each of the three is the text of a turn, with {} for its content."""
    turns = {"system": system, "user": user, "assistant": assistant}
    return (
        "{% for message in messages %}"
        f"{{{{ {turns!r}[message.role].format(message.content) }}}}"
        "{% endfor %}"
        f"{{{{ {opening!r} if add_generation_prompt }}}}"
    )


_FORMATS = {
    "chatml": _template(
        "<|im_start|>system\n{}<|im_end|>\n",
        "<|im_start|>user\n{}<|im_end|>\n",
        "<|im_start|>assistant\n{}<|im_end|>\n",
        opening="<|im_start|>assistant\n",
    ),
    "mistral-v7": _template("[SYSTEM_PROMPT] {}[/SYSTEM_PROMPT]", "[INST] {}[/INST]", " {}</s>"),
    "mistral-v7-tekken": _template("[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", "[INST]{}[/INST]", "{}</s>"),
}


def stored_template(metadata: Metadata) -> str | None:
    source = metadata.get("tokenizer.chat_template")
    return source if isinstance(source, str) and source.strip() else None


def as_jinja(source: str) -> str:
    """The template itself, or the one that it names."""
    name = source.strip()
    if not re.fullmatch(r"[\w.-]+", name):
        return source
    if name not in _FORMATS:
        raise UnsupportedError(f"it is only the name {name!r}, and the known ones are {', '.join(_FORMATS)}")
    return _FORMATS[name]
