"""Holds a build of logits.c to the logits that release 0.1.0 gave."""

import subprocess
from pathlib import Path

import numpy as np

PROGRAM = Path(__file__).with_name("logits.c")
MODELS = Path(__file__).parents[1] / "data/released_states"


def assert_gives_released_logits(command, device):
    for name, tokens in (("qwen35moe", 25), ("gpt-oss", 135)):
        printed = subprocess.check_output([*command, MODELS / f"{name}.gguf", device, str(tokens)])
        expected = np.fromfile(MODELS / f"{name}.logits", "<f4")
        assert np.linalg.norm(np.array(printed.split(), float) - expected) < 2e-3 * np.linalg.norm(expected)
