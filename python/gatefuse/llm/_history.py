"""Fits tools, earlier calls and their results to a chat template, also to one that knows none of them."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count, groupby
from typing import Any, TypeAlias

from gatefuse._advice import AdvisedError
from gatefuse.llm._call_formats import FORMATS, recognized
from gatefuse.llm._messages import Message
from gatefuse.llm._template import ChatTemplate
from gatefuse.llm._tools import Tool, Toolset, function_of

Messages: TypeAlias = list[dict[str, Any]]

_QUESTION = {"role": "user", "content": "Hello"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "Any"}}}
_TOOLS = Toolset([{"name": "probe_tool", "description": "Any", "parameters": _PARAMETERS}]).offered
_INSTRUCTIONS = """\
You can use these tools. Each line has a tool's name, its purpose and the JSON schema of its arguments:
{tools}

To use one, write this with its name and your arguments, and wait for the result:
{example}"""


def _as_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _decoded_call(call: Any) -> dict[str, Any]:
    function = function_of(call, "tool_calls")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (RecursionError, ValueError) as error:
        raise ValueError(f"tool_calls: expected arguments in JSON: {error}") from None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"tool_calls: expected an object as the arguments, got {type(arguments).__name__}")
    if not isinstance(call.get("id"), str | None):
        raise ValueError("tool_calls: expected a string as the id")
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def decoded(message: Message) -> dict[str, Any]:
    """With the arguments of its calls as dicts, so that no escape hides what they spell."""
    fields = dict(message)
    if calls := fields.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise ValueError(f"tool_calls: expected a list, got {type(calls).__name__}")
        fields["tool_calls"] = list(map(_decoded_call, calls))
    if fields.get("reasoning_content"):
        fields.setdefault("thinking", fields["reasoning_content"])  # as gpt-oss and LFM2 call it
    return fields | {"content": fields.get("content") or ""}


def _exchange(calls: int, arguments: object) -> Messages:
    ids = [f"{number:09}" for number in range(calls)]
    function = {"name": "probe_tool", "arguments": arguments}
    made = [{"id": one, "type": "function", "function": function} for one in ids]
    results = [{"role": "tool", "content": "probe_result", "tool_call_id": one} for one in ids]
    return [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": made},
        *(result | {"name": "probe_tool"} for result in results),
    ]


def _one_call_each(messages: Messages) -> Iterator[dict[str, Any]]:
    """Each further call of a message becomes a message of its own, right before its result."""
    later: dict[str, dict[str, Any]] = {}
    for message in messages:
        if message["role"] != "tool":
            yield from later.values()
            later = {}
        elif (asking := later.pop(str(message.get("tool_call_id")), None)) is not None:
            yield asking
        calls = message.get("tool_calls", [])
        later |= {one["id"]: {"role": "assistant", "content": "", "tool_calls": [one]} for one in calls[1:]}
        yield message | {"tool_calls": calls[:1]} if calls else message
    yield from later.values()


def _results_from_the_user(messages: Messages) -> Iterator[dict[str, Any]]:
    """A user's message next to results joins them, since many templates want the roles to alternate."""
    for _, group in groupby(messages, lambda message: message["role"] in ("tool", "user")):
        turn = list(group)
        if all(message["role"] != "tool" for message in turn):
            yield from turn
            continue
        forms = {"tool": "<tool_response>\n{}\n</tool_response>", "user": "{}"}
        yield {
            "role": "user",
            "content": "\n".join(forms[one["role"]].format(one["content"]) for one in turn),
        }


class History:
    """What a template can show is found by rendering small conversations, once."""

    def __init__(self, template: ChatTemplate, source: str) -> None:
        self._template = template
        self._own_format = recognized(source)
        self.format = self._own_format or FORMATS["hermes"]

    def fitted(self, messages: Messages, tools: Sequence[Tool]) -> tuple[Messages, dict[str, Any]]:
        """The messages and the further variables for the template. Markers that it adds are real ones."""
        # Calls in a notation that no format describes could not be read, so the model is taught another.
        is_foreign = bool(tools) and self._own_format is None
        if any("tool_calls" in message for message in messages):
            messages = list(self._linked(messages))
            if is_foreign or self._arguments is None:
                messages = list(map(self._with_calls_as_content, messages))
            else:
                messages = list(map(self._with_own_calls, messages))
                if any(len(one.get("tool_calls", ())) > 1 for one in messages) and not self._shows_two_calls:
                    messages = list(_one_call_each(messages))
        if any(message["role"] == "tool" for message in messages) and (is_foreign or not self._shows_results):
            messages = list(_results_from_the_user(messages))
        if tools and (is_foreign or not self._shows_tools):
            return self._with_instructions(messages, tools), {}
        return messages, {"tools": tools} if tools else {}

    def _linked(self, messages: Messages) -> Iterator[dict[str, Any]]:
        """Calls get ids that suit the template. Results get those ids and the names, and the calls' order."""
        numbers, waiting = count(), list[tuple[object, dict[str, Any]]]()
        for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                yield from _answering(group, waiting)
                continue
            waiting = []
            for message in group:
                calls = []
                for call, number in zip(message.get("tool_calls", ()), numbers, strict=False):
                    own = self.format.call_id.format(name=call["function"]["name"], number=number)
                    calls.append(call | {"id": own or call.get("id") or f"call_{number}"})
                    waiting.append((call.get("id"), calls[-1]))
                yield message | {"tool_calls": calls} if calls else message

    def _with_own_calls(self, message: dict[str, Any]) -> dict[str, Any]:
        if "tool_calls" not in message:
            return message
        for call in message["tool_calls"] if self._arguments is str else ():
            call["function"] = call["function"] | {"arguments": _as_text(call["function"]["arguments"])}
        if self.format is FORMATS["gpt-oss"] and message.get("thinking") and message["content"]:
            # Its template has one place for both.
            return message | {"thinking": f"{message['thinking']}\n{message['content']}", "content": ""}
        return message

    def _with_calls_as_content(self, message: dict[str, Any]) -> dict[str, Any]:
        fields = dict(message)
        if functions := [call["function"] for call in fields.pop("tool_calls", ())]:
            calls = self.format.written_calls((one["name"], one["arguments"]) for one in functions)
            fields["content"] = "\n".join(filter(None, (fields["content"], calls)))
        return fields

    def _with_instructions(self, messages: Messages, tools: Sequence[Tool]) -> Messages:
        text = _INSTRUCTIONS.format(
            tools="\n".join(_as_text(tool["function"]) for tool in tools),
            example=self.format.written_calls([("tool_name", {"argument": "value"})]),
        )
        first = messages[0] if messages else _QUESTION
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *messages[1:]]
        if first["role"] != "user" or self._shows_system:
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *messages[1:]]

    def _shown(self, messages: Sequence[Message]) -> str:
        try:
            return self._template.render(messages, True, {"tools": _TOOLS})
        except AdvisedError:
            return ""

    @cached_property
    def _shows_tools(self) -> bool:
        return "probe_tool" in self._shown([_QUESTION])

    @cached_property
    def _shows_system(self) -> bool:
        return "probe_text" in self._shown([{"role": "system", "content": "probe_text"}, _QUESTION])

    @cached_property
    def _arguments(self) -> type | None:
        """The type that the template wants arguments in, if it shows calls."""
        for kind in (dict, str):
            text = self._shown(self._probe(1, kind))
            if "probe_value" in text and "{'probe_key': 'probe_value'}" not in text:
                return kind
        return None

    @cached_property
    def _shows_two_calls(self) -> bool:
        return self._shown(self._probe(2, self._arguments)).count("probe_value") > 1

    @cached_property
    def _shows_results(self) -> bool:
        messages = self._probe(1, self._arguments)
        if self._arguments is None:
            messages = list(map(self._with_calls_as_content, messages))
        return "probe_result" in self._shown(messages)

    @staticmethod
    def _probe(calls: int, kind: type | None) -> Messages:
        arguments = {"probe_key": "probe_value"}
        return _exchange(calls, _as_text(arguments) if kind is str else arguments)


def _answering(
    results: Iterable[dict[str, Any]], calls: Sequence[tuple[object, Mapping[str, Any]]]
) -> Messages:
    """Most templates show no ids, so only the order tells the model which call a result answers."""
    places: dict[object, list[int]] = {}
    for place in reversed(range(len(calls))):
        places.setdefault(calls[place][0], []).append(place)
    placed = []
    for result in results:
        given = result.get("tool_call_id")
        if isinstance(given, str | None) and places.get(given):
            call = calls[place := places[given].pop()][1]
            placed.append((place, {"name": call["function"]["name"]} | result | {"tool_call_id": call["id"]}))
        else:
            placed.append((len(calls), result))
    return [result for _, result in sorted(placed, key=lambda entry: entry[0])]
