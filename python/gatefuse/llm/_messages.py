"""What a caller hands to a chat template: messages and options, which hold JSON's kinds of values."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

Message: TypeAlias = Mapping[str, Any]
TemplateOptions: TypeAlias = Mapping[str, Any]

PROMPT_BYTES = 8 << 20  # about two million tokens
_DEEPEST = 64
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# gpt-oss reads the word in its prompt, and was trained on only three.
_IN_CHANNELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_RESERVED = ("messages", "add_generation_prompt", "bos_token", "eos_token")


def checked_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{name}: expected a string, got {type(text).__name__}")
    if broken := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{name}: expected Unicode text, got a byte that is no UTF-8 at {broken.start()}")
    return text


def require_prompt_size(texts: Iterable[str]) -> None:
    if (size := sum(len(text.encode(errors="replace")) for text in texts)) > PROMPT_BYTES:
        raise ValueError(f"prompt: expected at most {PROMPT_BYTES} bytes, got {size}; give it in parts")


def with_texts(fields: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """A copy of a message or of options, with every string in its values changed, at any depth."""

    def changed(value: object, name: str, depth: int) -> object:
        if depth > _DEEPEST:
            raise ValueError(f"{name}: expected at most {_DEEPEST} levels of lists and dicts")
        if value is None or isinstance(value, bool | int | float):
            return value
        if isinstance(value, list | tuple):
            return [changed(item, name, depth + 1) for item in value]
        if isinstance(value, Mapping):
            return {change(checked_text(key, name)): changed(value[key], name, depth + 1) for key in value}
        return change(checked_text(value, name))

    return {checked_text(name, "a key"): changed(value, name, 0) for name, value in fields.items()}


def with_effort(
    options: TemplateOptions | None, effort: str | None, has_channels: bool
) -> TemplateOptions | None:
    """Each family's template has its own variable for how much the model thinks."""
    if effort is None or not isinstance(options, Mapping | None):
        return options
    if effort not in _EFFORTS:
        raise ValueError(f"reasoning_effort: expected one of {', '.join(_EFFORTS)}")
    thinks = effort != "none"
    effort = _IN_CHANNELS.get(effort, effort) if has_channels else effort
    return {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks, **(options or {})}


def check_messages(messages: Sequence[Message], options: TemplateOptions) -> None:
    for message in messages:
        if not isinstance(message, Mapping):
            raise ValueError(
                f"messages: expected dicts with a role and a content, got {type(message).__name__}"
            )
        # An assistant's message may consist of tool calls.
        if checked_text(message.get("role"), "role") != "assistant" or message.get("content") is not None:
            checked_text(message.get("content"), "content")
    if not isinstance(options, Mapping):
        raise ValueError(f"template_options: expected a dict, got {type(options).__name__}")
    if taken := [name for name in _RESERVED if name in options]:
        raise ValueError(f"template_options: {taken[0]} is no option, since gatefuse sets it")
    texts = list[str]()

    def noted(text: str) -> str:
        texts.append(text)
        return text

    for fields in (*messages, options):
        with_texts(fields, noted)
    require_prompt_size(texts)
