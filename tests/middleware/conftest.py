import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import rath


@pytest.fixture
def spans():
    """Turns spans on, with their content, and gives a function that lists the finished ones."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    rath.instrument(provider, content=True)
    yield exporter.get_finished_spans
    rath.instrument()
