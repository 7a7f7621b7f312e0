"""examples/generate.c, on a tiny model."""

import subprocess
from pathlib import Path

MODEL = Path(__file__).parents[1] / "data" / "released_states" / "qwen35moe.gguf"


def generate(gatefuse, *prompts):
    command = [Path(gatefuse.path).with_name("generate"), MODEL, "cpu", *prompts]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    answers = dict(line.split(": ") for line in result.stdout.splitlines())
    return result, {name: [int(id) for id in ids.split()] for name, ids in answers.items()}


def test_each_prompt_gets_its_own_answer(gatefuse):
    result, answers = generate(gatefuse, "1,2,3", "9,8,7,6,5")
    assert (result.returncode, result.stderr) == (0, "")
    assert [len(answers[f"answer {number}"]) for number in (0, 1)] == [16, 16]
    assert answers["answer 0"] != answers["answer 1"]
    assert generate(gatefuse, "9,8,7,6,5")[1] == {"answer 0": answers["answer 1"]}


def test_a_bad_prompt_fails_alone(gatefuse):
    result, answers = generate(gatefuse, "1,32", "1,2,3", "one")
    assert (result.returncode, list(answers)) == (1, ["answer 1"])
    first, last = result.stderr.splitlines()
    assert first.startswith("prompt 0: ") and "32" in first
    assert last.startswith("prompt 2: expected")
