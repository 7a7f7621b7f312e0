"""CUDA's kernel for prompts, at sizes that the reference of `gatefuse check` is too slow for."""

import pytest
import torch
from calls import assert_close, weights

import gatefuse

COLUMNS = 2560
TILE = 128  # the most tokens that never take this kernel
SHAPES = {
    "128 wide": (2880, 500),
    "192 wide": (5120, 500),
    "256 wide": (8200, 500),
    "many rounds": (5376, 4096),
}


def on_device(packed, name, device):
    return gatefuse.packed(torch.from_numpy(packed.data).to(device), name)


@pytest.mark.parametrize(("rows", "tokens"), SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("name", ["Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q8_0"])
def test_it_gives_the_bits_of_smaller_calls(cuda, name, rows, tokens):
    packed, values = weights(name, rows, COLUMNS)
    w = on_device(packed, name, cuda)
    x, bias, residual = (
        torch.randn(shape, device=cuda) for shape in ((tokens, COLUMNS), rows, (tokens, rows))
    )

    def forms(x, residual):
        options, sums = {"precision": "exact", "batch_invariant": True}, residual.clone()
        gatefuse.linear(x, w, residual=sums, out=sums, **options)
        return [sums, *(gatefuse.linear(own, w, bias, **options) for own in (x, x.half(), x.bfloat16()))]

    whole, pieces = forms(x, residual), map(forms, x.split(TILE), residual.split(TILE))
    for actual, parts in zip(whole, zip(*pieces, strict=True), strict=True):
        assert torch.equal(actual, torch.cat(parts))
    assert_close((whole[1][-9:] - bias).cpu().numpy(), x[-9:].cpu().numpy() @ values.T)


@pytest.mark.parametrize("size", [1280, 2560, 4096], ids=["128 wide", "192 wide", "256 wide"])
@pytest.mark.parametrize(("name", "activation"), [("Q4_K", "swiglu"), ("Q6_K", "geglu"), ("Q8_0", "swiglu")])
def test_a_dense_layer_gives_the_bits_of_smaller_calls(cuda, name, activation, size):
    shapes = (size, COLUMNS), (size, COLUMNS), (COLUMNS, size)
    matrices = (on_device(weights(name, 1, *shape)[0], name, cuda) for shape in shapes)
    router = torch.ones(1, COLUMNS, device=cuda)
    layer = gatefuse.MoE(router, *matrices, gatefuse.Routing(1), activation=activation, batch_invariant=True)
    x = torch.randn(500, COLUMNS, device=cuda)
    assert torch.equal(layer(x), torch.cat([layer(piece) for piece in x.split(TILE)]))
