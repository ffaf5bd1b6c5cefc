"""Defines the metrics that /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    """One server's Prometheus metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("kvport_requests", "Requests answered.", ["route", "status"], registry=registry)
        self.prompt_tokens = Counter("kvport_prompt_tokens", "Tokens of the prompts read.", registry=registry)
        self.reused_tokens = Counter("kvport_reused_tokens", "Prompt tokens found in a cache.", registry=registry)
        self.generated_tokens = Counter("kvport_generated_tokens", "Tokens generated.", registry=registry)
        self.running = Gauge("kvport_running_sequences", "Sequences in the batch.", registry=registry)
        self.waiting = Gauge("kvport_waiting_sequences", "Sequences waiting for a place.", registry=registry)
        self.first_token = Histogram(
            "kvport_first_token_seconds",
            "Time to the first token, queue included.",
            registry=registry,
            buckets=_SECONDS,
        )
