"""The input and output files of `gatefuse moe`."""

import io
import os
import pickle
import resource
import shutil
import signal
import subprocess

import numpy as np
import pytest
from model_files import HIDDEN
from numpy_moe import Layer, Model, row_errors

# Values that every float type holds exactly.
X = np.random.default_rng(0).standard_normal((6, HIDDEN)).astype(np.float16).astype(np.float32)


def npy(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, np.asanyarray(array), version)
    return stream.getvalue()


def npz():
    stream = io.BytesIO()
    np.savez(stream, x=X)
    return stream.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode() + data


def with_shape(shape):
    return with_header(f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}")


ACCEPTED = {
    **{kind: npy(X.astype(kind)) for kind in ("<f2", ">f2", "<f4", ">f4", "<f8", ">f8")},
    "version 2": npy(X, (2, 0)),
    "version 3": npy(X, (3, 0)),
    "one row": npy(X[0]),
    "batches": npy(X.reshape(2, 3, HIDDEN)),
    "Fortran order": npy(np.asfortranarray(X)),
    "batches in Fortran order": npy(np.asfortranarray(X.reshape(2, 3, HIDDEN))),
    "no tokens": npy(X[:0]),
    "another writer": with_header(
        f'{{"shape":(6,{HIDDEN}),"fortran_order":False,"descr":"<f4"}}\n', X.tobytes()
    ),
}

REFUSED = {
    "empty": (b"", "empty"),
    "text": (b"0.5, 1.5\n", "not a .npy file"),
    "npz": (npz(), "zip archive"),
    "pickle": (pickle.dumps(X), "pickle"),
    "cut in the header": (npy(X)[:40], "ends inside its header"),
    "cut in the data": (npy(X)[:-4], f"expected {X.nbytes} bytes of data for the shape [6, 256], got 6140"),
    "two arrays": (npy(X) * 2, "several arrays"),
    "version 4": (b"\x93NUMPY\x04\x00" + npy(X)[8:], "got 4.0"),
    "integers": (npy(X.astype("<i4")), "'<i4'"),
    "complex": (npy(X.astype("<c8")), "'<c8'"),
    "objects": (npy(X.astype(object)), "'|O'"),
    "records": (npy(np.zeros(3, [("a", "f4")])), "records"),
    "scalar": (npy(np.float32(1)), "single number"),
    "four axes": (npy(X.reshape(1, 2, 3, HIDDEN)), "more axes"),
    "transposed": (npy(X.T), "last axis of 256, the layer's hidden size, got the shape [256, 6]"),
    "past float32": (npy(np.full(HIDDEN, 1e300)), "does not fit"),
    "negative size": (with_shape((-1, HIDDEN)), "expected a size"),
    "huge size": (with_shape((2**40, HIDDEN)), "cut short"),
    "sizes that wrap": (with_shape((2**56, HIDDEN)), "too large"),
    "size past 64 bits": (with_shape((2**70, HIDDEN)), "expected a size"),
    "missing key": (with_header("{'descr': '<f4'}"), "lacks"),
    "control characters": (with_header("{'\x1b[2J': 1}"), "\\x1b[2J"),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted_input(layer_output, model, tmp_path, name):
    (tmp_path / "x.npy").write_bytes(ACCEPTED[name])
    x = np.load(tmp_path / "x.npy").astype(np.float64)
    out = layer_output(model, "--device", "reference", "--input", tmp_path / "x.npy")
    assert (out.shape, out.dtype) == (x.shape, np.float32)
    expected = Layer(Model(model), 0)(x.reshape(-1, HIDDEN))
    assert (row_errors(out.reshape(-1, HIDDEN), expected) < 1e-5).all()


@pytest.mark.parametrize("name", REFUSED)
def test_refused_input_keeps_the_output(gatefuse, model, tmp_path, name):
    content, complaint = REFUSED[name]
    (tmp_path / "x.npy").write_bytes(content)
    (tmp_path / "y.npy").write_text("earlier")
    message = gatefuse.error("moe", model, "--input", "x.npy", "--output", "y.npy", cwd=tmp_path)
    assert "x.npy" in message
    assert complaint in message
    assert (tmp_path / "y.npy").read_text() == "earlier"


@pytest.mark.parametrize("option", ["--input", "--output"])
@pytest.mark.parametrize("path", ["absent/x.npy", "folder"])
def test_bad_path(gatefuse, model, tmp_path, option, path):
    (tmp_path / "folder").mkdir()
    assert path in gatefuse.error("moe", model, option, path, cwd=tmp_path)


def test_failed_write_keeps_the_output(gatefuse, model, tmp_path):
    def allow_only_small_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    (tmp_path / "y.npy").write_text("earlier")
    arguments = ("moe", model, "--device", "reference", "--output", "y.npy")
    assert "y.npy" in gatefuse.error(*arguments, cwd=tmp_path, preexec_fn=allow_only_small_files)
    assert os.listdir(tmp_path) == ["y.npy"]
    assert (tmp_path / "y.npy").read_text() == "earlier"


@pytest.mark.parametrize("piped", [True, False])
def test_standard_output_gets_the_array_alone(gatefuse, layer_output, model, tmp_path, piped):
    layer_output(model, "--device", "reference")
    command = [gatefuse.path, "moe", model, "--device", "reference", "--output", "/dev/stdout"]
    with open(tmp_path / "redirected", "wb") as file:
        result = subprocess.run(
            command, stdout=subprocess.PIPE if piped else file, stderr=subprocess.PIPE, check=True
        )
    assert (result.stdout or (tmp_path / "redirected").read_bytes()) == (tmp_path / "y.npy").read_bytes()
    assert b"8 random tokens" in result.stderr


def test_output_may_replace_the_input(layer_output, model, tmp_path):
    np.save(tmp_path / "y.npy", X)
    out = layer_output(model, "--device", "reference", "--input", tmp_path / "y.npy")
    assert row_errors(out, Layer(Model(model), 0)(X)).max() < 1e-5


def test_output_may_not_replace_the_model(gatefuse, model, tmp_path):
    copy = shutil.copy(model, tmp_path)
    (tmp_path / "link").symlink_to(copy)
    assert "the model itself" in gatefuse.error("moe", copy, "--output", tmp_path / "link")
    assert (tmp_path / "link").read_bytes() == model.read_bytes()
