"""The packed modules."""

import copy
import io

import numpy as np
import pytest
import torch
from calls import BY_NAME, assert_close, floats, weights
from safetensors.torch import load, save

import gatefuse
from gatefuse.torch import PackedEmbedding, PackedExperts, PackedLinear


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = PackedEmbedding(weights("Q6_K", 10, 256)[0])
        self.linear = PackedLinear(weights("Q4_K", 256, 256)[0], floats(256), precision="exact")
        self.experts = PackedExperts(*(weights(name, 4, 256, 256)[0] for name in ("Q4_K", "Q4_K", "F16")))

    def forward(self, ids):
        x = self.linear(self.embedding(ids))
        return self.experts(x, torch.stack([ids % 4, ids % 3], dim=-1), x[..., :2])


IDS = torch.tensor([[1, 9, 4], [0, 2, 2]])


def test_each_module_computes_its_operator(torch_device):
    (w, values), bias, x = weights("Q5_K", 288, 256), floats(288), torch.randn(2, 256, 3).transpose(1, 2)
    linear = PackedLinear(w, bias, precision="exact").to(torch_device)
    assert (linear.in_features, linear.out_features) == (256, 288)
    assert_close(linear(x.to(torch_device)).cpu().numpy(), x.numpy() @ values.T + bias)
    rows = PackedEmbedding(w).to(torch_device)(IDS.to(torch_device)[:, -1])
    assert_close(rows.cpu().numpy(), values[[4, 2]], 1e-6)

    call = BY_NAME["moe_experts"]
    arguments = call.convert(np.asarray)
    inputs = [torch.from_numpy(arguments.pop(name)).to(torch_device) for name in ("x", "ids", "weights")]
    assert_close(PackedExperts(**arguments).to(torch_device)(*inputs).cpu().numpy(), call.results[0])


def test_a_cast_leaves_the_packed_bytes_alone(torch_device):
    stack = Stack()
    before, expected = copy.deepcopy(stack.state_dict()), stack(IDS)
    result = stack.to(torch_device, torch.float16)(IDS.to(torch_device))
    assert result.dtype == torch.float16
    assert_close(result.cpu().numpy(), expected.numpy(), 4e-2)
    for name in ("linear.weight", "embedding.weight", "experts.down"):
        assert torch.equal(stack.state_dict()[name].cpu(), before[name])


def through_pickle(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("stored", [through_pickle, lambda state: load(save(state))])
@pytest.mark.parametrize("assign", [False, True])
def test_a_round_trip_through_state_dict(stored, assign):
    first, second = Stack(), Stack()
    assert not torch.equal(first(IDS), second(IDS))
    (second.to("meta") if assign else second).load_state_dict(stored(first.state_dict()), assign=assign)
    assert torch.equal(first(IDS), second(IDS))
    assert torch.equal(first(IDS), copy.deepcopy(first)(IDS))


def test_the_bytes_of_another_format_are_refused():
    own, other = PackedLinear(weights("Q4_K", 8, 256)[0]), PackedLinear(weights("Q4_0", 8, 256)[0])
    assert own.weight.shape == other.weight.shape
    with pytest.raises(ValueError, match=r"weight: expected \['Q4_K'\], got \['Q4_0'\]"):
        own.load_state_dict(other.state_dict())
    assert not torch.equal(own.weight, other.weight)


def test_a_format_of_one_byte_for_each_value_keeps_its_shape_and_refuses_floats():
    rows = torch.randint(64, (8, 32), dtype=torch.uint8)
    layer = PackedLinear(gatefuse.Packed(torch.zeros_like(rows), "F8_E4M3"))
    layer.load_state_dict(layer.state_dict() | {"weight": rows})
    with pytest.raises(ValueError, match=r"weight: expected packed bytes, got torch\.float32"):
        layer.load_state_dict({"weight": torch.randn(8, 32)}, strict=False)
    assert torch.equal(layer.weight, rows)


def test_a_module_never_writes_to_a_read_only_array(layer_file):
    w = gatefuse.open_gguf(layer_file).tensors["blk.0.ffn_gate_inp.weight"]
    PackedLinear(w).weight.zero_()
    assert w.data.any()


def test_modules_compile_and_export():
    stack = Stack()
    assert torch.equal(torch.compile(stack, fullgraph=True, backend="aot_eager")(IDS), stack(IDS))
    assert torch.equal(torch.export.export(stack, (IDS,)).module()(IDS), stack(IDS))


@pytest.mark.parametrize("weight", [None, np.zeros((2, 144), np.uint8), floats(2, 3, 4), "text"])
def test_wrong_weights_are_named(weight):
    with pytest.raises(ValueError, match=r"^PackedLinear: weight: expected"):
        PackedLinear(weight)
