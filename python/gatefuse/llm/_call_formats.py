"""How each family of models writes tool calls. The parser, the grammar and the history all follow these."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, TypeAlias


class Slot(Enum):
    NAME = auto()
    ID = auto()  # which is not kept
    ARGUMENTS = auto()  # in the format's notation, or as a JSON object
    OBJECT = auto()  # JSON with both the name and the arguments


class Maybe:
    """Steps that the model may leave out. The first is a literal."""

    def __init__(self, first: str, *rest: "Step", is_usual: bool = True) -> None:
        self.first, self.rest, self.is_usual = first, rest, is_usual


# White space around a literal is written as it stands, and read in any amount.
Step: TypeAlias = str | Slot | Maybe
NAME, ID, ARGUMENTS, OBJECT = Slot


@dataclass(frozen=True)
class Tags:
    """Arguments as: `opening`, the key, `key_end`, one of `value_openings`, the bare value, `closing`."""

    opening: str
    key_end: str
    value_openings: Mapping[str, bool | None]  # whether the value is a string, or None if the schema tells
    closing: str
    ending: str  # what follows the last argument
    has_own_lines: bool = False  # a new line on each side is no part of a value


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Where there is a `closing`, all calls stand between one `opening` and it."""

    signs: tuple[str | re.Pattern[str], ...]  # a template that has all of these uses the format
    opening: tuple[Step, ...] = ()
    call: tuple[Step, ...]
    separator: str = ""
    closing: tuple[Step, ...] = ()
    notation: Literal["json", "gemma", "python"] | Tags = "json"
    arguments_key: str = "arguments"
    call_id: str = ""  # the form that the template needs, with {name} and {number}
    is_single: bool = False  # the model is trained for one call per answer
    ends_thinking: bool = False  # the model may begin a call without closing its thinking

    def triggers(self) -> Iterator[str]:
        """What calls can begin with."""
        for step in (*self.opening, *self.call):
            if not isinstance(step, Maybe):
                yield step.strip() if isinstance(step, str) else "{"
                return
            yield step.first.strip()

    def literals(self) -> Iterator[str]:
        for step in (*self.opening, *self.call, *self.closing):
            if not isinstance(step, Slot):
                yield step.first if isinstance(step, Maybe) else step

    def written(self, steps: Iterable[Step], name: str = "", arguments: str = "") -> str:
        slots = {NAME: name, ID: "0", ARGUMENTS: arguments}
        slots[OBJECT] = f'{{"name": {json.dumps(name)}, "{self.arguments_key}": {arguments}}}'

        def text(step: Step) -> str:
            if isinstance(step, Maybe):
                return "".join(map(text, (step.first, *step.rest))) if step.is_usual else ""
            return step if isinstance(step, str) else slots[step]

        return "".join(map(text, steps))

    def written_calls(self, calls: Iterable[tuple[str, Mapping[str, object]]]) -> str:
        """Of names and arguments, for a template that cannot write them."""

        def text(arguments: Mapping[str, object]) -> str:
            if self.notation == "python":
                return ", ".join(
                    f"{key}={json.dumps(arguments[key], ensure_ascii=False)}" for key in arguments
                )
            return json.dumps(arguments, ensure_ascii=False)

        middle = self.separator.join(self.written(self.call, name, text(given)) for name, given in calls)
        return self.written(self.opening) + middle + self.written(self.closing)


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


def _dsml(group: str, space: str = "") -> CallFormat:
    start, end = (f"<{slash}\uff5cDSML\uff5c{space}" for slash in ("", "/"))
    kinds = {'string="true">': True, 'string="false">': False}
    return CallFormat(
        signs=("\uff5cDSML\uff5c", f"{space}{group}>"),
        opening=(f"{start}{group}>\n",),
        call=(f'{start}invoke name="', NAME, '">\n', ARGUMENTS, f"\n{end}invoke>\n"),
        closing=(f"{end}{group}>",),
        notation=Tags(f'{start}parameter name="', '"', kinds, f"{end}parameter>", f"{end}invoke>"),
    )


def _json_list(sign: str, *opening: Step, call_id: str = "") -> CallFormat:
    return CallFormat(
        signs=(sign,),
        opening=(*opening, "["),
        call=(OBJECT,),
        separator=", ",
        closing=("]",),
        call_id=call_id,
    )


def _python_list(sign: str, opening: Step, closing: str) -> CallFormat:
    return CallFormat(
        signs=(sign,),
        opening=(opening, "["),
        call=(NAME, "(", ARGUMENTS, ")"),
        separator=", ",
        closing=("]", Maybe(closing)),
        notation="python",
    )


_BEGIN, _SEPARATOR, _END = map(_deepseek, ("tool call begin", "tool sep", "tool call end"))

# The first whose signs fit is the one.
FORMATS = {
    # Its header has many forms, which the reader turns into this one.
    "gpt-oss": CallFormat(
        signs=("<|channel|>", "<|call|>"),
        call=(
            "<|channel|>",
            "commentary to=functions.",
            NAME,
            " <|constrain|>",
            "json",
            "<|message|>",
            ARGUMENTS,
        ),
        is_single=True,
    ),
    "gemma": CallFormat(
        signs=("<|tool_call>",),
        call=("<|tool_call>", "call:", NAME, ARGUMENTS, "<tool_call|>"),
        notation="gemma",
    ),
    "glm": CallFormat(
        signs=("<tool_call>", "<arg_key>"),
        call=("<tool_call>", NAME, ARGUMENTS, "</tool_call>"),
        notation=Tags("<arg_key>", "</arg_key>", {"<arg_value>": None}, "</arg_value>", "</tool_call>"),
    ),
    "qwen-xml": CallFormat(
        signs=("<tool_call>", "<function=", "<parameter="),
        call=(
            Maybe("<tool_call>\n"),
            "<function=",
            NAME,
            ">\n",
            ARGUMENTS,
            "\n</function>",
            "\n</tool_call>",
        ),
        separator="\n",
        notation=Tags("<parameter=", ">", {"": None}, "</parameter>", "</function>", has_own_lines=True),
        ends_thinking=True,
    ),
    "hermes": CallFormat(
        signs=(re.compile(r'<tool_call>.{0,40}\{\\?"(name|arguments)', re.DOTALL),),
        call=("<tool_call>\n", OBJECT, "\n</tool_call>"),
        separator="\n",
    ),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4.1": _dsml("calls", " "),
    "deepseek-v4": _dsml("tool_calls"),
    "deepseek-v3": CallFormat(
        signs=(_BEGIN, "```json"),
        opening=(_deepseek("tool calls begin"),),
        call=(_BEGIN, "function", _SEPARATOR, NAME, "\n```json\n", ARGUMENTS, "\n```", _END),
        separator="\n",
        closing=(_deepseek("tool calls end"),),
    ),
    "deepseek-v3.1": CallFormat(
        signs=(_BEGIN,),
        opening=(_deepseek("tool calls begin"),),
        call=(_BEGIN, NAME, _SEPARATOR, ARGUMENTS, _END),
        closing=(_deepseek("tool calls end"),),
    ),
    "kimi": CallFormat(
        signs=("<|tool_calls_section_begin|>",),
        opening=("<|tool_calls_section_begin|>",),
        call=(
            *("<|tool_call_begin|>", Maybe("functions."), NAME, ":", ID),
            *("<|tool_call_argument_begin|>", ARGUMENTS, "<|tool_call_end|>"),
        ),
        closing=("<|tool_calls_section_end|>",),
        call_id="functions.{name}:{number}",
    ),
    "mistral": CallFormat(
        signs=("[TOOL_CALLS]", "[ARGS]"),
        call=("[TOOL_CALLS]", NAME, Maybe("[CALL_ID]", ID, is_usual=False), "[ARGS]", ARGUMENTS),
        call_id="{number:09}",
    ),
    "mistral-list": _json_list("[TOOL_CALLS]", "[TOOL_CALLS]", call_id="{number:09}"),
    # Granite 3.1 spells another marker than the one that its template asks for.
    "granite": _json_list("<|tool_call|>", Maybe("<|tool_call|>"), Maybe("<tool_call>", is_usual=False)),
    "lfm2": _python_list("List of tools: ", "<|tool_call_start|>", "<|tool_call_end|>"),
    "llama-json": CallFormat(
        signs=("ipython<|", '"parameters"'),
        call=(Maybe("<|python_tag|>", is_usual=False), OBJECT),
        separator="\n",
        arguments_key="parameters",
        is_single=True,
    ),
    "llama-python": _python_list("<|header_start|>ipython", Maybe("<|python_start|>"), "<|python_end|>"),
}


def recognized(template: str) -> CallFormat | None:
    def has(sign: str | re.Pattern[str]) -> bool:
        return sign in template if isinstance(sign, str) else bool(sign.search(template))

    return next((one for one in FORMATS.values() if all(map(has, one.signs))), None)
