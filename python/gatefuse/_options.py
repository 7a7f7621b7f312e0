"""The types of the operators' arguments."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, TypeVar

# A NumPy array, or any other that offers DLPack or the buffer protocol. No one type describes them all.
AnyArray: TypeAlias = Any
SameArray = TypeVar("SameArray")
# A name such as "cuda:1", or a torch.device.
Device: TypeAlias = Any
# A name such as "float16", or a type of NumPy or PyTorch.
DType: TypeAlias = Any

Precision: TypeAlias = Literal["fast", "exact"]
Score: TypeAlias = Literal["softmax", "sigmoid"]
ActivationKind: TypeAlias = Literal["swiglu", "situ", "swiglu_clamped", "geglu", "glu", "bilinear"]


@dataclass(frozen=True)
class Activation:
    """A gated activation with constants of its own. With the usual ones, its name alone serves.

    Of a gate value g and an up value u, with s the logistic function:

        swiglu          g s(g) u
        situ            gate_cap tanh(g / gate_cap) s(g) up_cap tanh(u / up_cap)
        swiglu_clamped  g s(alpha g) (u + 1), with g <= limit and |u| <= limit
        geglu           gelu(g) u, in the tanh form
        glu             s(g) u
        bilinear        g u
    """

    kind: ActivationKind = "swiglu"
    _: KW_ONLY
    gate_cap: float = 4.0
    up_cap: float = 25.0
    limit: float = 7.0
    alpha: float = 1.702


@dataclass(frozen=True)
class Routing:
    """How an MoE layer chooses its experts: the options of `route`."""

    top_k: int
    _: KW_ONLY
    normalize: bool = True
    score: Score = "softmax"
    bias: AnyArray | None = None
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
