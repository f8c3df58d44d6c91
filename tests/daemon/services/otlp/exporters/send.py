"""Sends one span and one log record, with an SDK that only the environment configures."""

from opentelemetry import logs, trace
from opentelemetry.sdk._configuration import _OTelSDKConfigurator

# What `opentelemetry-instrument` runs before the program.
_OTelSDKConfigurator().configure()
with trace.get_tracer("test").start_as_current_span("look") as span:
    span.set_attribute("input.value", "in the span: é")
    logs.get_logger("test").emit(body="in the record: é")
print(f"{span.get_span_context().trace_id:032x}")
