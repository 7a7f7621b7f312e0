"""Tests of the installed package. scripts/test-package builds it and runs them."""

import os

import calls
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from model_files import write_model

import gatefuse

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("HF_HUB_OFFLINE", "1")


@pytest.fixture(autouse=True)
def seeded():
    """A test gets the same data whichever tests ran before it."""
    calls.rng = np.random.default_rng(1)
    torch.manual_seed(1)


def present(name):
    if name != "cpu" and f"{name}:0" not in gatefuse.devices():
        assert f"GATEFUSE_TEST_{name.upper()}" not in os.environ, (
            f"a {name} device is demanded, and there is none"
        )
        pytest.skip(f"no {name} device")
    return name


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request):
    return present(request.param)


@pytest.fixture(params=["cpu", "cuda", "vulkan"])
def device(request):
    return present(request.param)


@pytest.fixture(params=["cuda", "vulkan"])
def gpu(request):
    return present(request.param)


@pytest.fixture
def cuda():
    return present("cuda")


@pytest.fixture(scope="session")
def layer_file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("layers") / "model.gguf")


@pytest.fixture(scope="session")
def served_file(tmp_path_factory):
    import servers

    return servers.write_model(tmp_path_factory.mktemp("served") / "small.gguf")
