"""Modules whose weights stay packed."""

# mypy: no-warn-return-any

import math
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.dlpack import from_dlpack

from gatefuse import _native
from gatefuse._array import Array
from gatefuse._call import Arguments
from gatefuse._devices import open_device
from gatefuse._gguf import Path, open_file
from gatefuse._moe_layer import ARRAYS, SCALES, SHARED_SCALES, MoE, read_layer
from gatefuse._options import Activation, ActivationKind, AnyArray, Device, Precision
from gatefuse._packed import FLOAT_FORMATS, FORMATS, Packed
from gatefuse._torch_ops.dispatch import run

_FLOAT_TYPES = {name: getattr(torch, dtype) for dtype, name in FLOAT_FORMATS.items()}
_SCALES = ("weight_scale", "weight_scale2", *SCALES, *SHARED_SCALES)
_TENSORS = ("weight", "w2", "bias2", *_SCALES, *ARRAYS)
# The arguments that take any format, with their number of axes. All others are floats.
_MATRICES = {"weight": 2, "w2": 2, "router": 2, "gate": 3, "up": 3, "down": 3}
_MATRICES |= {"shared_gate": 2, "shared_up": 2, "shared_down": 2}


def mapped(view: _native.View, number: int) -> Packed:
    """A tensor of a file that is open for this purpose alone, so that writes to it disturb nobody."""
    return Packed(from_dlpack(Array(view)), number)


def as_floats(weights: Packed) -> torch.Tensor:
    return weights.data.view(_FLOAT_TYPES[weights.type])


def _as_tensor(array: AnyArray, subject: str, name: str) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array.detach()
    device = _native.describe(array, subject, name)[2]
    # A module's tensors can be written, as by load_state_dict, so only what is known to allow it is shared.
    is_writable = isinstance(array, np.ndarray) and array.flags.writeable
    if is_writable and min(array.strides) >= 0 and array.dtype.name != "bfloat16":
        return torch.from_numpy(array)
    return from_dlpack(Array(_native.copy_to(array, device if device.startswith("cuda") else "cpu")))


class PackedModule(nn.Module):
    """Holds an operator's arguments. Packed weights are uint8 parameters, which no cast of floats touches."""

    replaced: tuple[str, ...] = ()  # the parts of the dense module that it stands for, by which PEFT targets

    def __init__(self, arguments: Arguments) -> None:
        nn.Module.__init__(self)  # and not that of nn.Linear, which would make dense weights
        self._types: dict[str, int] = {}
        self._options: Arguments = {}
        for name, value in arguments.items():
            if name not in _TENSORS:
                self._options[name] = value
            elif value is not None or name in ("weight", "gate", "up", "down"):
                self.register_parameter(name, nn.Parameter(self._hold(name, value), requires_grad=False))
            else:
                self.register_parameter(name, None)

    def _hold(self, name: str, value: Packed | AnyArray) -> torch.Tensor:
        subject = type(self).__name__
        tensor = _as_tensor(value.data if isinstance(value, Packed) else value, subject, name)
        if name in _MATRICES and tensor.dim() != _MATRICES[name]:
            raise ValueError(f"{subject}: {name}: expected {_MATRICES[name]} axes, got {tensor.dim()}")
        if name in _SCALES:
            floats = as_floats(Packed(tensor, value.type)) if isinstance(value, Packed) else tensor
            return floats.float().view(torch.int32)  # which a cast of the module leaves alone
        if not isinstance(value, Packed):
            if tensor.dtype not in _FLOAT_TYPES.values():
                raise ValueError(f"{subject}: {name}: expected floats or packed weights, got {tensor.dtype}")
            return tensor
        if name in _MATRICES:
            self._types[name] = value._number
            return tensor.view(torch.uint8)
        if value.type not in _FLOAT_TYPES:
            raise ValueError(f"{subject}: {name}: expected floats, got {value.type}")
        return as_floats(Packed(tensor, value.type))

    def _arguments(self) -> Arguments:
        arguments = dict(self._options)
        for name, tensor in self._parameters.items():
            if tensor is not None and name in _SCALES:
                arguments[name] = tensor.view(torch.float32)
            elif tensor is not None:
                arguments[name] = (tensor, self._types[name]) if name in self._types else tensor
        return arguments

    def _shape(self, name: str) -> tuple[int, ...]:
        tensor: Any = self._parameters[name]
        return Packed(tensor, self._types[name]).shape if name in self._types else tuple(tensor.shape)

    def get_extra_state(self) -> torch.Tensor:
        """The numbers of the formats, as a tensor so that safetensors can store them."""
        return torch.tensor(
            [self._types[name] for name in sorted(self._types)], dtype=torch.int32, device="cpu"
        )

    def set_extra_state(self, state: torch.Tensor) -> None:
        """The formats were found equal before any weights were loaded."""

    def check_state(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Raises unless the module's entries in a state dict are packed as its own weights are."""
        own, stored = self.get_extra_state(), state_dict.get(f"{prefix}_extra_state")
        # Some formats have rows of the same length, so the shapes alone would let wrong bytes in.
        if stored is not None and stored.tolist() != own.tolist():
            expected, found = ([FORMATS.get(n, [n])[0] for n in state.tolist()] for state in (own, stored))
            raise ValueError(f"{prefix}{'/'.join(sorted(self._types))}: expected {expected}, got {found}")
        for name in self._types:
            # With one byte for each value, the floats of a dense model would fit, and be cast.
            if (given := getattr(state_dict.get(prefix + name), "dtype", torch.uint8)) != torch.uint8:
                raise ValueError(f"{prefix}{name}: expected packed bytes, got {given}")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any
    ) -> None:
        self.check_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={FORMATS[number].name}{list(self._shape(name))}" for name, number in self._types.items()
        )


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """[..., K] as [T, K] with a contiguous last axis."""
    if not isinstance(x, torch.Tensor) or x.dim() == 0:
        raise ValueError(f"x: expected a tensor of at least one axis, got {type(x).__name__}")
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _like_rows(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return result if x.dim() == 2 else result.view(*x.shape[:-1], result.shape[1])


class PackedLinear(PackedModule, nn.Linear):
    """`nn.Linear` on packed weights [N, K], from [..., K] to [..., N]. `weight_scale` [1] multiplies them.

    It is an `nn.Linear` so that PEFT adapts it, but its `weight` holds bytes.
    """

    def __init__(
        self,
        weight: Packed | AnyArray,
        bias: AnyArray | None = None,
        *,
        weight_scale: AnyArray | None = None,
        precision: Precision = "fast",
        batch_invariant: bool = False,
    ) -> None:
        options = {"precision": precision, "batch_invariant": batch_invariant}
        self._set_up({"weight": weight, "bias": bias, "weight_scale": weight_scale, **options})

    def _set_up(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        self.out_features, self.in_features = self._shape("weight")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        arguments = self._arguments()
        arguments["w"], arguments["x"] = arguments["weight"], as_rows(x)
        return _like_rows(run("linear", arguments["x"], arguments), x)


class PackedEmbedding(PackedModule):
    """`nn.Embedding` on packed weights [N, K]. An id outside them gives zeros.

    The rows are decoded to `dtype`, which follows a cast such as `.to(torch.bfloat16)`.
    """

    _like: torch.Tensor

    def __init__(self, weight: Packed | AnyArray, *, dtype: torch.dtype = torch.float32) -> None:
        super().__init__({"weight": weight})
        self.num_embeddings, self.embedding_dim = self._shape("weight")
        self.register_buffer(
            "_like", torch.empty(0, dtype=dtype, device=self.get_parameter("weight").device), persistent=False
        )

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        flat = ids.reshape(-1).contiguous()
        arguments = {"w": self._arguments()["weight"], "ids": flat, "out_dtype": self._like.dtype}
        return run("gather_rows", flat, arguments).view(*ids.shape, self.embedding_dim)


class PackedExperts(PackedModule):
    """`moe_experts` as a module, which is called as the experts of transformers are."""

    def __init__(
        self,
        gate: Packed | AnyArray,
        up: Packed | AnyArray,
        down: Packed | AnyArray,
        *,
        activation: ActivationKind | Activation = "swiglu",
        first_expert: int = 0,
        gate_bias: AnyArray | None = None,
        up_bias: AnyArray | None = None,
        down_bias: AnyArray | None = None,
        gate_scale: AnyArray | None = None,
        up_scale: AnyArray | None = None,
        down_scale: AnyArray | None = None,
        precision: Precision = "fast",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(
            {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        )

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """x [..., H], with ids and weights [..., k]."""
        arguments = self._arguments()
        arguments["x"], arguments["ids"], arguments["weights"] = as_rows(x), as_rows(ids), as_rows(weights)
        return _like_rows(run("moe_experts", arguments["x"], arguments), x)


class PackedMoE(PackedModule):
    """A `gatefuse.MoE` as a module, from [..., H] to [..., H]."""

    def __init__(self, layer: MoE) -> None:
        super().__init__({name: value for name, value in layer._arguments.items() if name != "device"})

    @classmethod
    def from_gguf(
        cls,
        path: Path,
        layer: int = 0,
        device: Device = "cpu",
        *,
        precision: Precision = "fast",
        batch_invariant: bool = False,
    ) -> "PackedMoE":
        """A layer with its file's routing and activation. The CPU uses the weights as they are mapped."""
        options = {"precision": precision, "batch_invariant": batch_invariant}
        return cls(MoE._of({**read_layer(open_file(path), layer, mapped)[0], **options})).to(usable(device))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        arguments = self._arguments()
        arguments["x"] = as_rows(x)
        return _like_rows(run("moe_layer", arguments["x"], arguments), x)


def usable(device: Device) -> torch.device:
    """Refuses a device that the kernels cannot run on, before any weights move there."""
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device: expected cpu or cuda, got '{device}'")
    open_device(device)
    return torch.device(device)


def checked_options(
    subject: str, device: Device, dtype: torch.dtype | None, precision: Precision
) -> tuple[torch.device, torch.dtype]:
    """A loader's device, and the type of its activations."""
    place = usable(device)
    if dtype is None:
        dtype = torch.float32 if place.type == "cpu" else torch.bfloat16
    if dtype not in _FLOAT_TYPES.values():
        raise ValueError(f"{subject}: dtype: expected torch.float32, float16 or bfloat16, got {dtype!r}")
    if precision not in ("fast", "exact"):
        raise ValueError(f"{subject}: precision: expected 'fast' or 'exact', got {precision!r}")
    return place, dtype


def holds_packed(module: nn.Module) -> bool:
    return any(isinstance(part, PackedModule) for part in module.modules())


def count_values(model: nn.Module, only_trainable: bool, left_out: tuple[type, ...]) -> int:
    """Of a model's parameters once they are decoded, but for those of some kinds of module."""
    counts: dict[int, int] = {}
    for module in model.modules():
        for name, tensor in module.named_parameters(recurse=False):
            shape = module._shape(name) if isinstance(module, PackedModule) else tensor.shape
            is_counted = not isinstance(module, left_out) and (tensor.requires_grad or not only_trainable)
            counts.setdefault(id(tensor), math.prod(shape) * is_counted)
    return sum(counts.values())
