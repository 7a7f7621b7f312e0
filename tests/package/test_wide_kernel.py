"""CUDA's kernel for thousands of tokens, at sizes that the reference of `gatefuse check` is too slow for."""

import pytest
import torch
from calls import assert_close, weights

import gatefuse


@pytest.mark.parametrize(("rows", "tokens"), [(5376, 4096), (8200, 2500)], ids=["192 wide", "256 wide"])
@pytest.mark.parametrize("name", ["Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q8_0"])
def test_it_gives_the_bits_of_smaller_calls(cuda, name, rows, tokens):
    packed, values = weights(name, rows, 768)
    w = gatefuse.packed(torch.from_numpy(packed.data).to(cuda), name)
    x, bias, residual = (torch.randn(shape, device=cuda) for shape in ((tokens, 768), rows, (tokens, rows)))

    def forms(x, residual):
        options, sums = {"precision": "exact", "batch_invariant": True}, residual.clone()
        gatefuse.linear(x, w, residual=sums, out=sums, **options)
        return [sums, *(gatefuse.linear(own, w, bias, **options) for own in (x, x.half(), x.bfloat16()))]

    whole, pieces = forms(x, residual), map(forms, x.split(1000), residual.split(1000))
    for actual, parts in zip(whole, zip(*pieces, strict=True), strict=True):
        assert torch.equal(actual, torch.cat(parts))
    assert_close((whole[1][-9:] - bias).cpu().numpy(), x[-9:].cpu().numpy() @ values.T)
