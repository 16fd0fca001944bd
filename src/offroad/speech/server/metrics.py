"""What /metrics reports."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.responses = Counter(
            "offroad_http_responses", "Responses begun.", ["route", "status"], registry=registry
        )
        self.outcomes = Counter(
            "offroad_speech_requests", "Requests for speech that have ended.", ["outcome"], registry=registry
        )
        for outcome in ("stop", "length", "cancelled", "stalled", "error", "invalid", "overloaded"):
            self.outcomes.labels(outcome)
        self.frames = Counter(
            "offroad_frames", "Frames generated, 21.5 to a second of audio.", registry=registry
        )
        self.failures = Counter(
            "offroad_engine_failures", "Steps of the engine that failed.", registry=registry
        )
        self.first_audio = Histogram(
            "offroad_first_audio_seconds",
            "From a streamed request to its first audio.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.duration = Histogram(
            "offroad_speech_seconds",
            "From a request to the end of its audio.",
            buckets=_SECONDS,
            registry=registry,
        )

    def watch(self, name: str, description: str, read: Callable[[], float]) -> None:
        Gauge(f"offroad_{name}", description, registry=self.registry).set_function(read)
