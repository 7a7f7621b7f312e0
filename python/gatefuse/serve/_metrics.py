"""What /metrics tells Prometheus."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100)
# By their names in the statistics.
_GAUGES = {
    "open": ("open_answers", "Answers that count against the limit of the queue"),
    "running": ("running_requests", "Requests that have a place in the batch"),
    "waiting": ("waiting_requests", "Requests in the queue"),
    "pages": ("cache_pages", "Pages of the cache"),
    "used_pages": ("cache_used_pages", "Pages that running requests hold"),
    "cached_pages": ("cache_kept_pages", "Pages that are kept only for later requests"),
    "expert_slots": ("expert_cache_slots", "Experts that the GPUs hold, if not all of them fit"),
}
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts"),
    "cached_tokens": ("cached_prompt_tokens", "Tokens of prompts that were found in the cache"),
    "generated_tokens": ("generated_tokens", "Tokens of answers"),
    "steps": ("steps", "Steps of the engine"),
    "rounds": ("rounds", "Times that a step drew for an answer; each gives a token, and the accepted drafts"),
    "drafted_tokens": ("drafted_tokens", "Drafts that were checked"),
    "accepted_tokens": ("accepted_tokens", "Drafts that were right"),
    "preemptions": ("preemptions", "Times that a request had to give up its pages"),
    "expert_hits": ("expert_hits", "Experts that a step found in the expert cache"),
    "experts_copied": ("experts_copied", "Experts that a step had to copy to a GPU"),
    "experts_on_cpu": ("experts_on_cpu", "Experts that a step left to the CPU"),
}


class Metrics(Collector):
    def __init__(self, statistics: Callable[[], Mapping[str, int]]) -> None:
        self._statistics = statistics
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"gatefuse_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.first_token = histogram("time_to_first_token", "From a request's arrival to its first text")
        self.between_tokens = histogram("time_between_tokens", "From one text of an answer to the next")
        self.requests = Counter(
            "gatefuse_requests", "Requests for the model's work, by status", ["status"], registry=registry
        )

    def collect(self) -> Iterator[Metric]:
        statistics = self._statistics()
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for key, (name, meaning) in table.items():
                yield family(f"gatefuse_{name}", meaning, statistics[key])
