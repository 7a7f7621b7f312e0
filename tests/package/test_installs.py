"""Each way to install gives a package and a command that work outside the checkout.

tests/installs tries a git address, with each extra.
"""

import os
import shutil
import subprocess
import sys
import venv
from importlib.metadata import requires
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from sources import copy_source, output

import gatefuse

PROGRAM = """
import gatefuse, numpy
print(gatefuse.__file__)
print(gatefuse.route(numpy.float32([[1, 3, 2]]), 2)[0])
print(gatefuse.devices())
"""

pytestmark = pytest.mark.skipif("GATEFUSE_DIST" not in os.environ, reason="run by `make test-package`")


def source(way, folder):
    if way in ("whl", "tar.gz"):
        return next(Path(os.environ["GATEFUSE_DIST"]).glob(f"*.{way}"))
    return copy_source(folder)


def test_every_dependency_has_both_bounds():
    for requirement in map(Requirement, requires("gatefuse")):
        assert requirement.name == "gatefuse" or {">=", "<"} <= {
            one.operator for one in requirement.specifier
        }


@pytest.mark.parametrize("way", ["whl", "tar.gz", "folder"])
def test_an_install_works_with_numpy_alone(tmp_path, way):
    prefix = tmp_path / "environment"
    venv.create(prefix, symlinks=True)
    # The tests' own build tools serve, so this needs no network, and ccache knows their headers.
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir", "--ignore-installed"]
    target = source(way, tmp_path / "source")
    output(sys.executable, "-m", "pip", "install", *options, "--prefix", prefix, target)
    shutil.rmtree(tmp_path / "source", ignore_errors=True)
    packages = next(prefix.glob("lib/python*/site-packages"))
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)

    lines = output(prefix / "bin/python", "-I", "-c", PROGRAM, cwd=tmp_path).splitlines()
    assert lines == [str(packages / "gatefuse/__init__.py"), "[[1 2]]", str(gatefuse.devices())]
    assert gatefuse.__version__ in output(prefix / "bin/python", "-I", prefix / "bin/gatefuse", "--version")
    library = Path(output(prefix / "bin/python", "-I", "-m", "gatefuse", "--prefix").strip())
    assert library == packages / "gatefuse"
    for part in ("include/gatefuse/gatefuse.h", "lib/libgatefuse.so", "lib/cmake/gatefuse"):
        assert (library / part).exists()
    text_command = [prefix / "bin/python", "-I", prefix / "bin/gatefuse-llm", "chat", "model.gguf"]
    assert (
        "pip install 'huggingface_hub<" in subprocess.run(text_command, capture_output=True, text=True).stderr
    )
