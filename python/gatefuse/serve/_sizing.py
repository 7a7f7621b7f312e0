"""How many requests a server runs at once, if nobody says."""

import contextlib
from dataclasses import replace

from gatefuse._gguf import GGUFFile
from gatefuse.llm._loading import Loading

_TOKENS_PER_SEQUENCE = 2048  # with less of the cache, more sequences would only preempt each other


def sequences_for(file: GGUFFile, loading: Loading) -> int | None:
    """On a GPU, the most that cost neither context nor room for experts. None is the engine's default."""
    plain = replace(loading, sequences=None).plan(file)
    if plain["host_memory"]:
        return None
    if plain["devices"] == 1:  # more sequences are no reason to take further GPUs
        loading = replace(loading, device=plain["device"])
    cpu_experts = 0 if loading.cpu_experts == "auto" else loading.cpu_experts
    for sequences in (256, 128, 64, 32, 16):
        with contextlib.suppress(MemoryError):
            facts = replace(loading, sequences=sequences, cpu_experts=cpu_experts).plan(file)
            wanted = sequences * min(_TOKENS_PER_SEQUENCE, plain["context"])
            if facts["context"] >= plain["context"] and facts["cache_tokens"] >= wanted:
                return sequences
    return None
