"""The tests read GATEFUSE_COMMAND and GATEFUSE_LIBRARY: the paths of the command and the shared library."""

import json
import os
import subprocess

import numpy as np
import pytest
from model_files import write_model


def required_path(variable):
    if variable not in os.environ:
        pytest.fail(f"set {variable}, or run the tests with `make test`", pytrace=False)
    return os.path.abspath(os.environ[variable])


def without_device(name):
    """Skips the test, unless a variable demands the device."""
    variable = f"GATEFUSE_TEST_{name.upper()}"
    if variable in os.environ or name not in ("cuda", "vulkan"):
        pytest.fail(f"no {name} device, though the tests need one ({variable})", pytrace=False)
    pytest.skip(f"no {name} device")


class Command:
    def __init__(self, path):
        self.path = path

    def run(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        return subprocess.run(
            [self.path, *map(str, arguments)], encoding="utf-8", timeout=900, check=False, **options
        )

    def output(self, *arguments):
        result = self.run(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def json(self, *arguments):
        return json.loads(self.output(*arguments, "--json"), parse_constant=pytest.fail)

    def error(self, *arguments, code=1, **options):
        """The one line that a failing run prints."""
        result = self.run(*arguments, **options)
        assert result.returncode == code, result.stderr
        assert result.stderr.startswith("gatefuse: error: ")
        assert result.stderr.count("\n") == 1
        return result.stderr


@pytest.fixture(scope="session")
def gatefuse():
    return Command(required_path("GATEFUSE_COMMAND"))


@pytest.fixture(scope="session")
def comparison():
    if "GATEFUSE_VERSUS_GGML" not in os.environ:
        pytest.skip("GATEFUSE_VERSUS_GGML does not name the comparison with ggml")
    return Command(required_path("GATEFUSE_VERSUS_GGML"))


@pytest.fixture(scope="session")
def library_path():
    return required_path("GATEFUSE_LIBRARY")


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request, gatefuse):
    if request.param == "cuda" and "cuda:0" not in gatefuse.output("devices"):
        without_device("cuda")
    return request.param


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.gguf")


@pytest.fixture
def layer_output(gatefuse, tmp_path):
    """Runs `gatefuse moe` and loads what it saved."""

    def run(*arguments):
        gatefuse.output("moe", *arguments, "--output", tmp_path / "y.npy")
        return np.load(tmp_path / "y.npy")

    return run
