"""The example blocks against float64 NumPy, on weights that PyPI's `gguf` decodes."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

WRITER = Path(__file__).parents[2] / "examples" / "random_block.py"
PRECISIONS = pytest.mark.parametrize(("options", "bound"), [((), 4e-2), (("--exact",), 3e-3)])


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def logistic(x):
    return 1 / (1 + np.exp(-x))


def attention(w, q, k, v):
    """Of [..., tokens, heads, size], with q and k rotated as complex numbers."""
    pairs = w.cos.shape[1]

    def rotate(heads):
        turned = (heads[..., :pairs] + 1j * heads[..., pairs : 2 * pairs]) * (w.cos + 1j * w.sin)[:, None]
        return np.concatenate([turned.real, turned.imag, heads[..., 2 * pairs :]], -1)

    weights = np.exp(np.einsum("...qhd,...khd->...hqk", rotate(q), rotate(k)) / np.sqrt(q.shape[-1]))
    mixed = np.einsum("...hqk,...khd->...qhd", weights / weights.sum(-1, keepdims=True), v)
    return mixed.reshape(*q.shape[:-2], -1) @ w.attention_out.T


def diffusion_block(w, situ):
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = np.split(w.modulation[w.rows], 6, -1)
    panel = (rms(w.x) * w.attention_norm * (1 + scale) + shift) @ w.qkv.T
    q, k, v = (part.reshape(len(w.x), -1, len(w.q_norm)) for part in np.split(panel, 3, -1))
    x = w.x + gate * attention(w, rms(q) * w.q_norm, rms(k) * w.k_norm, v)
    first, second = np.split((rms(x) * w.mlp_norm * (1 + mlp_scale) + mlp_shift) @ w.mlp_in.T, 2, -1)
    if situ:
        hidden = 4 * np.tanh(second / 4) * logistic(second) * 25 * np.tanh(first / 25)
    else:
        hidden = first * logistic(first) * second
    return x + mlp_gate * (hidden @ w.mlp_out.T)


def vit_block(w):
    panel = (rms(w.x) * w.attention_norm) @ w.qkv.T
    q, k, v = np.split(panel.reshape(*w.x.shape[:2], *w.qkv_bias.shape) + w.qkv_bias, 3, -1)
    x = w.x + w.attention_scale * (attention(w, rms(q), rms(k), v) + w.attention_out_bias)
    gate, up = np.split((rms(x) * w.mlp_norm) @ w.mlp_in.T + w.mlp_in_bias, 2, -1)
    return x + w.mlp_scale * ((gate * logistic(gate) * up) @ w.mlp_out.T + w.mlp_out_bias)


class Example:
    def __init__(self, gatefuse, folder, kind):
        self.program = type(gatefuse)(Path(gatefuse.path).with_name(f"{kind}_block"))
        self.file, self.output = folder / "block.gguf", folder / "output"
        subprocess.run([sys.executable, WRITER, kind, self.file], check=True)
        self.tensors = SimpleNamespace()
        for tensor in gguf.GGUFReader(self.file).tensors:
            values = np.array(tensor.data)
            if tensor.name != "rows":
                values = gguf.dequantize(values, tensor.tensor_type).astype(np.float64)
            setattr(self.tensors, tensor.name, values)

    def error(self, expected, *options):
        """Of the worst token, relative to what the block adds to it."""
        self.program.output(self.file, self.output, *options)
        got = np.fromfile(self.output, np.float32).reshape(expected.shape)
        update = np.linalg.norm(expected - self.tensors.x, axis=-1)
        return (np.linalg.norm(got - expected, axis=-1) / update).max()


@pytest.fixture(scope="module")
def diffusion(gatefuse, tmp_path_factory):
    return Example(gatefuse, tmp_path_factory.mktemp("diffusion"), "diffusion")


@pytest.fixture(scope="module")
def vit(gatefuse, tmp_path_factory):
    return Example(gatefuse, tmp_path_factory.mktemp("vit"), "vit")


@PRECISIONS
@pytest.mark.parametrize("switch", [(), ("--situ",)])
def test_the_diffusion_block(diffusion, device, options, bound, switch):
    expected = diffusion_block(diffusion.tensors, situ=bool(switch))
    assert diffusion.error(expected, "--device", device, *options, *switch) < bound


@PRECISIONS
def test_the_vit_block(vit, device, options, bound):
    assert vit.error(vit_block(vit.tensors), "--device", device, *options) < bound


def test_a_wrong_file_or_option_is_refused(diffusion, vit, tmp_path):
    output = tmp_path / "output"
    for result, message in [
        (diffusion.program.run(vit.file, output), "no usable tensor modulation"),
        (vit.program.run(diffusion.file, output), "do not agree"),
        (vit.program.run(vit.file, output, "--situ"), "usage: vit_block"),
    ]:
        assert result.returncode == 1
        assert message in result.stderr
    assert not output.exists()
