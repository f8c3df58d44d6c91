// A server with what the conformance suite asks for, so that each of its checks has work to do.
import { randomUUID } from "node:crypto";
import { setTimeout as pause } from "node:timers/promises";
import { InMemoryEventStore } from "@modelcontextprotocol/sdk/examples/shared/inMemoryEventStore.js";
import { createMcpExpressApp } from "@modelcontextprotocol/sdk/server/express.js";
import { Server } from "@modelcontextprotocol/sdk/server/index.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { ResultSchema } from "@modelcontextprotocol/sdk/types.js";

const text = (words) => ({ type: "text", text: words });
const image = { type: "image", data: "AAAA", mimeType: "image/png" };
const resource = { type: "resource", resource: { uri: "test://a", mimeType: "text/plain", text: "a" } };
const titled = [{ const: "value1", title: "First" }];
const listed = { type: "string", enum: ["option1"] };

const ask = async (extra, method, params) => [
  text(JSON.stringify(await extra.sendRequest({ method, params }, ResultSchema))),
];
const elicit = (properties) => (extra) =>
  ask(extra, "elicitation/create", { message: "?", requestedSchema: { type: "object", properties } });
const thrice = (method, paramsOf) => async (extra) => {
  for (const progress of [0, 50, 100]) {
    await extra.sendNotification({ method, params: paramsOf(extra, progress) });
    await pause(50);
  }
  return [text("done")];
};

const tools = {
  test_simple_text: () => [text("a")],
  test_error_handling: () => [text("an error")],
  test_image_content: () => [image],
  test_audio_content: () => [{ type: "audio", data: "AAAA", mimeType: "audio/wav" }],
  test_embedded_resource: () => [resource],
  test_multiple_content_types: () => [text("a"), image, resource],
  json_schema_2020_12_tool: () => [],
  test_tool_with_logging: thrice("notifications/message", (_, data) => ({ level: "info", data })),
  test_tool_with_progress: thrice("notifications/progress", ({ _meta }, progress) => ({
    progressToken: _meta.progressToken,
    progress,
    total: 100,
  })),
  test_sampling: (extra) =>
    ask(extra, "sampling/createMessage", {
      messages: [{ role: "user", content: text("?") }],
      maxTokens: 100,
    }),
  test_elicitation: elicit({ username: { type: "string" }, email: { type: "string" } }),
  test_elicitation_sep1034_defaults: elicit({
    name: { type: "string", default: "John Doe" },
    age: { type: "integer", default: 30 },
    score: { type: "number", default: 95.5 },
    status: { type: "string", enum: ["active", "inactive", "pending"], default: "active" },
    verified: { type: "boolean", default: true },
  }),
  test_elicitation_sep1330_enums: elicit({
    untitledSingle: listed,
    titledSingle: { type: "string", oneOf: titled },
    legacyEnum: { ...listed, enumNames: ["One"] },
    untitledMulti: { type: "array", items: listed },
    titledMulti: { type: "array", items: { anyOf: titled } },
  }),
  test_reconnection: async (extra) => {
    extra.closeSSEStream?.();
    await pause(100);
    return [text("resumed")];
  },
};
const inputSchema = {
  $schema: "https://json-schema.org/draft/2020-12/schema",
  type: "object",
  $defs: { address: { type: "object" } },
  properties: { address: { $ref: "#/$defs/address" } },
  additionalProperties: false,
};

const methods = {
  "tools/list": () => ({
    tools: Object.keys(tools).map((name) => ({ name, description: name, inputSchema })),
  }),
  "tools/call": async ({ name }, extra) => ({
    content: await tools[name](extra),
    isError: name === "test_error_handling",
  }),
  "resources/list": () => ({ resources: [] }),
  "resources/read": ({ uri }) => ({
    contents: [{ uri, mimeType: "a/b", ...(uri.endsWith("binary") ? { blob: "AAAA" } : { text: uri }) }],
  }),
  "prompts/list": () => ({ prompts: [] }),
  "prompts/get": (params) => ({
    messages: [text(JSON.stringify(params)), image, resource].map((content) => ({ role: "user", content })),
  }),
  "completion/complete": () => ({ completion: { values: [] } }),
};

const sessions = new Map();
async function newSession() {
  const capabilities = { tools: {}, resources: {}, prompts: {}, logging: {}, completions: {} };
  const server = new Server({ name: "conforming", version: "1" }, { capabilities });
  server.fallbackRequestHandler = async ({ method, params }, extra) =>
    (await methods[method]?.(params, extra)) ?? {};
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    eventStore: new InMemoryEventStore(),
    retryInterval: 100,
    onsessioninitialized: (id) => sessions.set(id, transport),
  });
  await server.connect(transport);
  return transport;
}

createMcpExpressApp()
  .all("/mcp", async (request, response) => {
    const transport = sessions.get(request.headers["mcp-session-id"]) ?? (await newSession());
    await transport.handleRequest(request, response, request.body);
  })
  .listen(process.env.PORT);
