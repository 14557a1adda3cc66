"""What the kernel reports, as OpenTelemetry spans.

A turn may outlive its process, so no span is held open here. The store keeps each span's id and
start, and the span is made whole once its work has ended.
"""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

import attrs
import trio

from cellkeep.actors import extras
from cellkeep.actors.observers import conventions
from cellkeep.actors.runtime.observer import Observer
from cellkeep.store_sqlite.values.activities import Activity
from cellkeep.store_sqlite.values.errors import InvalidRequestError


@attrs.frozen
class Telemetry:
    """Pass it to `open_runtime` to export traces. It needs the extra `otel`.

    exporter: an OpenTelemetry `SpanExporter`. By default, OTLP over HTTP, which the standard
        variables such as `OTEL_EXPORTER_OTLP_ENDPOINT` configure.
    content: put instructions, messages, tools' arguments and results, and errors' text in spans.
    """

    exporter: Any = None
    content: bool = attrs.field(default=False, kw_only=True)


@contextlib.asynccontextmanager
async def observers_for(telemetry: Telemetry | None) -> AsyncIterator[list[Observer]]:
    if telemetry is None:
        yield []
        return
    if not isinstance(telemetry, Telemetry):
        raise InvalidRequestError(f"telemetry takes Telemetry(...), not {telemetry!r:.80}.")
    spans = _Spans(telemetry)
    try:
        yield [spans]
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(spans.provider.shutdown)


class _StoredIds:
    """Stands in for the SDK's id generator, and gives it the ids in `traceparent`."""

    traceparent = ""

    def generate_trace_id(self) -> int:
        return int(self.traceparent[3:35], 16)

    def generate_span_id(self) -> int:
        return int(self.traceparent[36:52], 16)

    def is_trace_id_random(self) -> bool:
        return False


class _Spans(Observer):
    def __init__(self, telemetry: Telemetry) -> None:
        def load(module: str) -> Any:
            return extras.require(f"opentelemetry.{module}", "otel")

        sdk, export = load("sdk.trace"), load("sdk.trace.export")
        exporter = telemetry.exporter
        if exporter is None:
            exporter = load("exporter.otlp.proto.http.trace_exporter").OTLPSpanExporter()
        elif not isinstance(exporter, export.SpanExporter):
            raise InvalidRequestError(f"exporter takes a SpanExporter, not {exporter!r:.80}.")
        self.tracing = "content" if telemetry.content else "on"
        self._api, self._ids = load("trace"), _StoredIds()
        self._no_context = load("context").Context()
        self._propagator = load("trace.propagation.tracecontext").TraceContextTextMapPropagator()
        self.provider = sdk.TracerProvider(id_generator=self._ids, shutdown_on_exit=False)
        self.provider.add_span_processor(export.BatchSpanProcessor(exporter))
        self._tracer = self.provider.get_tracer("cellkeep")

    def ended(self, session_id: str, activities: Sequence[Activity]) -> None:
        for activity in filter(self._is_sampled, activities):
            self._export(session_id, activity)

    def _is_sampled(self, activity: Activity) -> bool:
        """Asked as if for the root, so that a trace is kept or dropped whole."""
        self._ids.traceparent = activity.span.id
        trace_id = self._ids.generate_trace_id()
        result = self.provider.sampler.should_sample(self._no_context, trace_id, "")
        return bool(result.decision.is_sampled())

    def _export(self, session_id: str, activity: Activity) -> None:
        api, place = self._api, activity.span
        span = self._tracer.start_span(
            conventions.name_of(activity),
            self._propagator.extract({"traceparent": place.parent or ""}, self._no_context),
            api.SpanKind.CLIENT if activity.kind == "model" else api.SpanKind.INTERNAL,
            conventions.attributes_of(session_id, activity),
            start_time=int(place.started_at * 1e9),
        )
        if activity.error is not None:
            span.set_status(api.StatusCode.ERROR, activity.content.get("error"))
        # The clock may have been set back since it began.
        span.end(int(max(place.started_at, activity.ended_at) * 1e9))
