// Sends one span and one log record, with an SDK that only the environment configures.
const { trace } = require("@opentelemetry/api");
const { logs } = require("@opentelemetry/api-logs");
const { NodeSDK } = require("@opentelemetry/sdk-node");

const sdk = new NodeSDK();
sdk.start();
trace.getTracer("test").startActiveSpan("look", (span) => {
  span.setAttribute("input.value", "in the span: é");
  logs.getLogger("test").emit({ body: "in the record: é" });
  span.end();
  console.log(span.spanContext().traceId);
});
sdk.shutdown();
