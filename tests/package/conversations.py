"""Each official client asks a real model for the weather, and runs the tool that the model calls."""

import json

QUESTION = {"role": "user", "content": "What is the weather in Paris right now?"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAMED = {"name": "get_weather", "description": "Get the current weather in a city."}
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}


def run_tool(name, arguments):
    assert (name, arguments) == ("get_weather", {"city": "Paris"})
    return json.dumps({"temperature": "23 C", "sky": "sunny"})


def by_chat(server):
    chat, tools = (
        server.openai().chat.completions,
        [{"type": "function", "function": {**NAMED, "parameters": CITY}}],
    )
    (choice,) = chat.create(messages=[QUESTION], tools=tools, max_tokens=80, **GREEDY).choices
    assert choice.finish_reason == "tool_calls", choice
    (call,) = choice.message.tool_calls
    content = run_tool(call.function.name, json.loads(call.function.arguments))
    messages = [QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": content}]
    chunks = chat.create(messages=messages, tools=tools, max_tokens=40, stream=True, **GREEDY)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def by_responses(server):
    responses, tools = server.openai().responses, [{"type": "function", **NAMED, "parameters": CITY}]
    with responses.stream(input=[QUESTION], tools=tools, max_output_tokens=80, **GREEDY) as stream:
        (call,) = stream.get_final_response().output
    output = run_tool(call.name, json.loads(call.arguments))
    items = [QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": output}]
    return responses.create(input=items, tools=tools, max_output_tokens=40, **GREEDY).output_text


def by_messages(server):
    client, tools = server.anthropic().messages, [{**NAMED, "input_schema": CITY}]
    with client.stream(messages=[QUESTION], tools=tools, max_tokens=80, **GREEDY) as stream:
        (call,) = stream.get_final_message().content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": run_tool(call.name, call.input)}
    messages = [QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    message = client.create(messages=messages, tools=tools, max_tokens=40, **GREEDY)
    assert message.usage.cache_read_input_tokens > 0
    return message.content[0].text
