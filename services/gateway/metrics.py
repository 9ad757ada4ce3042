"""The gateway's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Histogram

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"triptych_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"triptych_{name}", meaning, buckets=SECONDS, registry=registry)

        self.requests = counter("requests", "Requests that have ended", "outcome")
        self.resumes = counter("resumes", "Times that a request went back through prefill")
        self.encoded_units = counter("encoded_units", "Units that encoders ran for this gateway")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens found in a prefix cache")
        self.generated_tokens = counter("generated_tokens", "Tokens in answers")
        self.unit_seconds = seconds("unit_seconds", "An encoder's time for one unit")
        self.first_token_seconds = seconds("first_token_seconds", "From arrival to the first token")
