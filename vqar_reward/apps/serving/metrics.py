"""What the server tells Prometheus."""

from collections.abc import Callable

from vqar_reward.errors import import_extra

prometheus = import_extra("prometheus_client", "serve", "The server")

_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300  # A strict reward on a CPU takes minutes.
_SCORES = [tenth / 10 for tenth in range(1, 11)]


class Metrics:
    """Each server has a registry of its own, so that one process can hold several."""

    def __init__(self, waiting_pairs: Callable[[], int]) -> None:
        self._registry = prometheus.CollectorRegistry()
        shared = {"namespace": "vqar", "registry": self._registry}
        self.requests = prometheus.Counter("requests", "Requests answered.", ["path", "status"], **shared)
        self.seconds = prometheus.Histogram("request_seconds", "Time to answer.", ["path"], buckets=_SECONDS, **shared)
        self.pairs = prometheus.Counter("pairs", "Pairs of photo and caption, done or failed.", ["outcome"], **shared)
        self.decisions = prometheus.Counter("gate_decisions", "Captions gated.", ["route", "review_reason"], **shared)
        self.scores = prometheus.Histogram("gate_scores", "Scores of the captions gated.", buckets=_SCORES, **shared)
        prometheus.Gauge("waiting_pairs", "Pairs queued or being scored.", **shared).set_function(waiting_pairs)
        prometheus.ProcessCollector(registry=self._registry)

    def page(self, accept: str) -> tuple[bytes, dict[str, str]]:
        """The body and the headers, in the format that the request's `Accept` header asks for."""
        encode, content_type = prometheus.exposition.choose_encoder(accept)
        return encode(self._registry), {"Content-Type": content_type}
