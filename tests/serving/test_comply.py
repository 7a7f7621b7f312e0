"""llm-comply holds the three dialects against their published schemas, here with real Granite."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from servers import command

ANTHROPIC = ["--auth-header", "x-api-key", "--no-bearer", "-H", "anthropic-version:2023-06-01"]


@pytest.fixture(scope="module")
def server():
    with command(Path(os.environ["GATEFUSE_MODELS"]) / "granite.gguf", "--api-key", "sesame") as running:
        yield running


@pytest.mark.parametrize(
    ("dialect", "flags", "passed", "failed"),
    [
        ("openai-chat", [], 7, "chat-image-input"),
        ("open-responses", [], 11, "image-input"),
        ("anthropic", ANTHROPIC, 7, "anth-image-input"),
    ],
)
def test_every_case_passes_but_the_image(server, dialect, flags, passed, failed):
    program = Path(sys.executable).with_name("llm-comply")
    target = ["--format", dialect, "-u", f"{server.url}/v1", "-k", "sesame", "-m", "granite", "--json"]
    results = json.loads(subprocess.run([program, *target, *flags], stdout=subprocess.PIPE).stdout)["results"]
    assert {one["id"]: one["errors"] for one in results if one["status"] == "failed"}.keys() == {failed}, (
        results
    )
    assert sum(one["status"] == "passed" for one in results) == passed
