from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

VERSION: str
HAS_CUDA: bool
HAS_VULKAN: bool
TYPES: list[tuple[str, int, int, int]]  # name, number, values and bytes of a block

class UnsupportedError(ValueError, NotImplementedError): ...

class View:
    def __init__(self, view: View, /) -> None: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    _address: int
    _element_bytes: int
    _is_dense: bool
    _read_only: bool
    def _strided(
        self, offset: int, shape: Sequence[int], strides: Sequence[int], read_only: bool, /
    ) -> View: ...
    def _lend(self, versioned: bool, /) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

OPERATORS: list[str]

# Each field's name in Python and in C, its kind, whether it must be given, whether it is written, and its
# default. The kinds are array, weights, cache, result, activation, str, bool, int and float.
def describe_fields(operator: str, /) -> list[tuple[str, str, str, bool, bool, Any]]: ...

class Call:
    results: list[tuple[list[int], str]]
    result_place: str
    requires_gradient: bool
    written: list[str]
    def __init__(self, name: str, arguments: dict[str, Any], /) -> None: ...
    def run(self, results: list[Any], /) -> None: ...

class RoutingFacts(TypedDict):
    experts: int
    top_k: int
    normalize: bool
    sigmoid: bool
    shared_size: int

class ModelFacts(TypedDict):
    layers: int
    hidden_size: int
    vocabulary: int
    trained_context: int
    tied_head: bool
    eps: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    rotated_size: int
    attention_scale: float
    rope: dict[str, Any]  # transformers' rope_parameters, always with an attention_factor
    ffn_size: int  # of an expert, if there are any
    dense_size: int  # of the first layer's plain network, or 0
    routing: RoutingFacts | None  # also None for experts that do not run as layers of their own

class File:
    def __init__(self, path: bytes, /) -> None: ...
    # From the first bytes and the whole size of each part. EOFError asks for more bytes.
    @staticmethod
    def from_headers(label: bytes, parts: Sequence[tuple[bytes, int]]) -> File: ...
    def keys(self) -> list[str]: ...
    def value(self, index: int, /) -> Any: ...
    def tensor_names(self) -> list[str]: ...
    def tensor(self, index: int, /) -> tuple[View, int]: ...
    def release(self, index: int, /) -> None: ...
    def moe_layers(self) -> list[int]: ...
    def moe_layer(self, layer: int, /) -> dict[str, Any]: ...
    def model_facts(self) -> ModelFacts: ...

def architectures() -> list[str]: ...  # those of the registry that run whole

class EngineOptions:
    def __init__(
        self,
        context: int = 0,
        sequences: int = 0,
        cache_tokens: int = 0,
        kv_type: str = "f16",
        host_layers: int | None = None,
        gpu_bytes: int = 0,
        threads: int = 0,
        exact: bool = False,
        batch_invariant: bool = False,
        draft: bytes = b"auto",
        draft_tokens: int = 0,
    ) -> None: ...

class Sampling:
    def __init__(
        self,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        seed: int,
        repetition_penalty: float,
        presence_penalty: float,
        frequency_penalty: float,
        biases: Mapping[int, float],
    ) -> None: ...

class Update:
    tokens: list[tuple[int, float, dict[int, float]]]  # each id, its log-probability, and the likeliest
    ending: Literal["end_token", "max_tokens", "context", "cancelled", "failed"] | None
    cached_tokens: int
    read_tokens: int
    drafts: tuple[int, int, int]  # so far: rounds, drafted tokens and accepted ones
    logits: Any  # the rows, one after the other, in a NumPy array
    def raise_failure(self) -> None: ...

class Guide:
    def exchange(self, mask: bytes, /) -> int | None: ...  # waits for the token, or None once it is closed
    def close(self, reason: str, /) -> None: ...

# It adds `up @ down`, both of float16, to some rows of a tensor. The label is for messages.
class Lora:
    def __init__(
        self, label: str, weight: str, first_row: int, rows: int, rank: int, down: bytes, up: bytes, /
    ) -> None: ...

class Engine:
    is_lost: bool  # in the child of a fork
    def __init__(
        self,
        file: File,
        device: str,
        options: EngineOptions,
        progress: Callable[[int, int], object],
        adapter: Sequence[Lora],
        /,
    ) -> None: ...
    def describe(self) -> dict[str, Any]: ...
    def submit(
        self,
        prompt: Sequence[int],
        max_tokens: int | None,
        end_tokens: Sequence[int] = (),
        sampling: Sampling = ...,
        allowed_tokens: Sequence[int] | None = None,
        log_probabilities: int | None = None,
        logit_rows: int = 0,
        resume_points: Sequence[int] = (),
        most_unread: int = 0,
        cache_group: int = 0,
        guide: Guide | None = None,
    ) -> int: ...
    def poll(self, request: int, seconds: float, /) -> Update: ...
    def wait_for_news(self, seconds: float, /) -> list[int] | None: ...  # None once it is closed
    def cancel(self, request: int, /) -> None: ...
    def statistics(self) -> dict[str, int]: ...
    def close(self) -> None: ...

def plan(file: File, device: str, options: EngineOptions, /) -> dict[str, Any]: ...
def allocate(shape: Sequence[int], dtype: str, device: str, /) -> View: ...
def copy_to(array: object, device: object, /) -> View: ...
def describe(array: object, operation: str, argument: str, /) -> tuple[tuple[int, ...], str, str]: ...
def survey() -> list[tuple[str, int]]: ...
def open_device(device: object, /) -> str: ...
def set_threads(threads: int, /) -> None: ...
def forget_gpus() -> None: ...
