"""The tools that a caller offers, and the calls that a model makes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

Tool: TypeAlias = Mapping[str, Any]
ToolChoice: TypeAlias = Literal["auto", "none", "required"] | Mapping[str, Any]

NAME_CHARACTERS = re.compile(r"[A-Za-z0-9_./-]*")
_LONGEST_NAME = 128
_MOST_TOOLS = 512


class ToolCall(NamedTuple):
    """`arguments` is the text of a JSON object."""

    id: str
    name: str
    arguments: str


class CallPiece(NamedTuple):
    """The next part of a call's arguments. A call whose last piece never comes was malformed or cut."""

    index: int  # type: ignore[assignment]  # it hides tuple.index
    id: str
    name: str
    arguments: str
    is_last: bool

    # So a loop that shows text need not tell the kinds of piece apart.
    @property
    def text(self) -> str:
        return ""

    @property
    def thinking(self) -> bool:
        return False


def function_of(entry: object, name: str) -> dict[str, Any]:
    """Of {"type": "function", "function": {...}}, or of the bare inner dict."""
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f'{name}: expected {{"type": "function", "function": {{"name": ...}}}}')
    return {key: value for key, value in function.items() if value is not None and key != "type"}


def _checked_function(tool: object) -> dict[str, Any]:
    function = function_of(tool, "tools")
    name = function["name"]
    if not (0 < len(name) <= _LONGEST_NAME and NAME_CHARACTERS.fullmatch(name)):
        expected = f"a name of 1 to {_LONGEST_NAME} letters, digits and _ . / -"
        raise ValueError(f"tools: expected {expected}, got {name[:200]!r}")
    # Many templates fail without these two.
    function = {"name": name, "description": "", "parameters": {}} | function
    if not isinstance(function["description"], str) or not isinstance(function["parameters"], Mapping):
        raise ValueError(f"tools: {name}: expected a string as the description, and a dict as the parameters")
    function["parameters"] = function["parameters"] or {"type": "object", "properties": {}}
    return function


class Toolset:
    """`offered` is what the prompt lists, and `schemas` has the parameters of those that may be called."""

    def __init__(
        self, tools: Sequence[Tool] | None = None, choice: ToolChoice = "auto", is_parallel: bool = True
    ) -> None:
        tools = () if tools is None else tools
        if not isinstance(tools, list | tuple) or len(tools) > _MOST_TOOLS:
            raise ValueError(f"tools: expected a list of at most {_MOST_TOOLS}")
        functions = list(map(_checked_function, tools))
        self.schemas: dict[str, Mapping[str, Any]] = {one["name"]: one["parameters"] for one in functions}
        if len(self.schemas) != len(functions):
            raise ValueError("tools: expected names that differ")
        self.is_forced = choice not in ("auto", "none")
        self.is_parallel = bool(is_parallel)
        if isinstance(choice, Mapping):
            if (name := function_of(choice, "tool_choice")["name"]) not in self.schemas:
                raise ValueError(f"tool_choice: expected one of the tools, got {name[:200]!r}")
            self.schemas, self.is_parallel = {name: self.schemas[name]}, False
        elif choice == "none":
            functions, self.schemas = [], {}
        elif choice not in ("auto", "required"):
            raise ValueError("tool_choice: expected 'auto', 'none', 'required' or a dict that names a tool")
        if self.is_forced and not functions:
            raise ValueError("tool_choice: a call is required, and there are no tools")
        self.offered = [{"type": "function", "function": function} for function in functions]
