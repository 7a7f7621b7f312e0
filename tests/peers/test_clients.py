"""The official clients hold a conversation with tool calls with a real model."""

import os
from pathlib import Path

from conversations import by_chat, by_messages, by_responses
from servers import command


def test_each_dialect_calls_a_tool_and_uses_its_result():
    with command(Path(os.environ["GATEFUSE_MODELS"]) / "granite.gguf", "--context", "2048") as server:
        for converse in (by_chat, by_responses, by_messages):
            assert "23" in converse(server)
