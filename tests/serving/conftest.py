"""The server's slow tests. `.ci/run serving` runs them. It needs the real models in GATEFUSE_MODELS."""

import pytest
from servers import write_model


@pytest.fixture(scope="session")
def served_file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("served") / "small.gguf")
