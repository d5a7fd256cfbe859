"""Prometheus's metrics, and the log of requests."""

import json
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mfrec.serve.holder import Holder

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Monitor:
    def __init__(self, holder: Holder) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("mfrec_requests", "Requests.", ["route", "status"], registry=registry)
        self.latency = Histogram(
            "mfrec_request_duration_seconds", "Time to answer.", ["route"], registry=registry, buckets=_SECONDS
        )
        self._lists = Counter("mfrec_lists", "Lists from /recommend.", ["cold"], registry=registry)

        def age(moment: float | None) -> float:
            return math.nan if moment is None else time.time() - moment

        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "cold_user_share": ("Of all lists so far, those for unknown users.", self._cold_share),
            "model_age_seconds": ("Since training or the last update.", lambda: age(holder.current.model_time)),
            "catalogue_age_seconds": ("Since its file was written.", lambda: age(holder.current.catalogue_time)),
            "stale": ("1 while a file cannot be loaded.", lambda: bool(holder.problem)),
        }
        for name, (meaning, function) in gauges.items():
            Gauge(f"mfrec_{name}", meaning, registry=registry).set_function(function)
        for cold in ("true", "false"):
            self._lists.labels(cold)

    def count_list(self, cold: bool) -> None:
        self._lists.labels("true" if cold else "false").inc()

    def _cold_share(self) -> float:
        (family,) = self._lists.collect()
        counts = {own.labels["cold"]: own.value for own in family.samples if own.name.endswith("_total")}
        return counts["true"] / (sum(counts.values()) or 1)


class Observed:
    """Counts and times every request, refused ones too. With `log`, each also gets a line of JSON."""

    def __init__(self, app: ASGIApp, monitor: Monitor, routes: set[str], log: Callable[[str], None] | None) -> None:
        self.app, self._monitor, self._routes, self._log = app, monitor, routes, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start, answered = time.perf_counter(), False

        async def observing(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                self._record(scope, message["status"], time.perf_counter() - start)
            await send(message)

        try:
            await self.app(scope, receive, observing)
        except Exception:
            if not answered:
                self._record(scope, 500, time.perf_counter() - start)
            raise

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        route = scope["path"] if scope["path"] in self._routes else "other"  # any path would add a series for good
        self._monitor.requests.labels(route, status).inc()
        self._monitor.latency.labels(route).observe(seconds)
        if self._log:
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            asked = {"method": scope["method"], "path": scope["path"], "query": scope["query_string"].decode("latin-1")}
            self._log(json.dumps({"time": now, **asked, "status": status, "ms": round(1000 * seconds, 2)}))
