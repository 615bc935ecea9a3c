"""What a server tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 150, 600)


class Metrics:
    """One server's counters, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.responses = Counter(
            "hecompile_responses", "Responses by status", ["status"], registry=registry
        )
        self.rows = Counter("hecompile_rows", "Rows answered", registry=registry)
        self.uploads = Counter("hecompile_key_uploads", "Keys received", registry=registry)
        self.evictions = Counter("hecompile_key_evictions", "Keys evicted", registry=registry)
        self.run_seconds = Histogram(
            "hecompile_run_seconds",
            "Time to compute a request",
            buckets=_SECONDS,
            registry=registry,
        )
        self.keys = Gauge("hecompile_keys", "Keys held", registry=registry)
        self.versions = Gauge("hecompile_versions", "Versions held", registry=registry)
        self.backlog = Gauge(
            "hecompile_backlog", "Requests arriving, waiting or running", registry=registry
        )
