"""The same two tool calls, as each family of models writes them."""

import re
from functools import cache

from vocabularies import vocabulary_with

from gatefuse.llm import Tokenizer

SCHEMAS = {
    "look": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 4}, "days": {"$ref": "#/$defs/days"}},
        "required": ["city"],
        "$defs": {"days": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2}},
    },
    "look_up": {"type": "object", "properties": {"city": {"enum": ["Lima"]}}, "required": ["city"]},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": one}} for name, one in SCHEMAS.items()]
CALLS = [("look", {"city": "Oslo", "days": [1, 2]}), ("look_up", {"city": "Lima"})]
FIRST, SECOND = '{"city": "Oslo", "days": [1, 2]}', '{"city": "Lima"}'
LIST = f'[{{"name": "look", "arguments": {FIRST}}}, {{"name": "look_up", "arguments": {SECOND}}}]'
PYTHON = """[look(city="Oslo", days=[1, 2]), look_up(city='Lima')]"""


def deepseek(text):
    return text.replace("|", "\uff5c").replace("~", "\u2581")


def dsml(group, space=""):
    text = (
        f'\n\n<@{group}>\n<@invoke name="look">\n<@parameter name="city" string="true">Oslo</@parameter>\n'
        '<@parameter name="days" string="false">[1, 2]</@parameter>\n</@invoke>\n<@invoke name="look_up">\n'
        f'<@parameter name="city" string="true">Lima</@parameter>\n</@invoke>\n</@{group}>'
    )
    return deepseek(text.replace("@", "|DSML|" + space))


SAMPLES = {
    "gpt-oss": f"<|channel|>commentary to=functions.look <|constrain|>json<|message|>{FIRST}<|end|>"
    f"<|start|>assistant to=functions.look_up<|channel|>commentary json<|message|>{SECOND}",
    "gemma": '<|tool_call>call:look{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>'
    '<|tool_call>call:look_up{city:<|"|>Lima<|"|>}<tool_call|>',
    "glm": "<tool_call>look\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>days</arg_key>"
    "<arg_value>[1, 2]</arg_value></tool_call>"
    "<tool_call>look_up<arg_key>city</arg_key><arg_value>Lima</arg_value></tool_call>",
    "qwen-xml": "<tool_call>\n<function=look>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=look_up>\n<parameter=city>\nLima\n</parameter>\n</function>\n</tool_call>",
    "hermes": f'<tool_call>\n{{"name": "look", "arguments": {FIRST}}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "look_up", "arguments": {SECOND}}}\n</tool_call>',
    "deepseek-v3.2": dsml("function_calls"),
    "deepseek-v4.1": dsml("calls", " "),
    "deepseek-v4": dsml("tool_calls"),
    "deepseek-v3": deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>look\n```json\n{FIRST}\n```"
        f"<|tool~call~end|>\n<|tool~call~begin|>function<|tool~sep|>look_up\n```json\n{SECOND}\n```"
        "<|tool~call~end|><|tool~calls~end|>"
    ),
    "deepseek-v3.1": deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>look<|tool~sep|>{FIRST}<|tool~call~end|>"
        f"<|tool~call~begin|>look_up<|tool~sep|>{SECOND}<|tool~call~end|><|tool~calls~end|>"
    ),
    "kimi": "<|tool_calls_section_begin|>"
    f"<|tool_call_begin|>functions.look:0<|tool_call_argument_begin|>{FIRST}<|tool_call_end|>"
    f"<|tool_call_begin|>functions.look_up:1<|tool_call_argument_begin|>{SECOND}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "mistral": f"[TOOL_CALLS]look[ARGS]{FIRST}[TOOL_CALLS]look_up[CALL_ID]abc123xyz[ARGS]{SECOND}",
    "mistral-list": f"[TOOL_CALLS] {LIST}",
    "granite": f"<|tool_call|>{LIST}",
    "lfm2": f"<|tool_call_start|>{PYTHON}<|tool_call_end|>",
    "llama-json": f'<|python_tag|>{{"name": "look", "parameters": {FIRST}}}\n'
    f'{{"name": "look_up", "parameters": {SECOND}}}',
    "llama-python": PYTHON,
}


def markers_of(form):
    """They are control tokens, which an answer would hide."""
    pattern = '<\\|[\\w"]+\\|?>|</?(?:tool_call\\|?|arg_\\w+)>|\\[[A-Z_]+\\]|<\uff5ctool.*?>|\uff5cDSML\uff5c'
    ends = ["<|call|>", "<|return|>"] * (form == "gpt-oss")
    return dict.fromkeys([*re.findall(pattern, SAMPLES[form]), *ends], 3) | {"</think>": 4}


@cache
def tokenizer_for(form):
    return Tokenizer(vocabulary_with(markers_of(form)))
