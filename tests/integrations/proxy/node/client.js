// The official TypeScript client at work on server-everything. It takes a URL or a command.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import * as types from "@modelcontextprotocol/sdk/types.js";

const [command, ...args] = process.argv.slice(2);
const client = new Client(
  { name: "test", version: "1" },
  { capabilities: { sampling: {}, elicitation: { form: {} } } },
);
client.setRequestHandler(types.CreateMessageRequestSchema, () => ({
  model: "scripted",
  role: "assistant",
  content: { type: "text", text: "sampled" },
}));
client.setRequestHandler(types.ElicitRequestSchema, () => ({
  action: "accept",
  content: { name: "Ann" },
}));
await client.connect(
  command.startsWith("http")
    ? new StreamableHTTPClientTransport(new URL(command))
    : new StdioClientTransport({ command, args, env: process.env }),
);
await client.listTools();

const research = async () => {
  const call = { name: "simulate-research-query", arguments: { topic: "tea" } };
  for await (const message of client.experimental.tasks.callToolStream(call)) {
    if (message.type === "error") throw message.error;
    if (message.type === "result") return message.result;
  }
};
const call = (name, values, options) => client.callTool({ name, arguments: values }, undefined, options);
const progress = [];
const onprogress = (one) => progress.push(one.progress);
const [task, sum, sampled, elicited, refused, prompt] = await Promise.all([
  research(),
  call("get-sum", { a: 1, b: 2 }),
  call("trigger-sampling-request", { prompt: "Hello" }),
  call("trigger-elicitation-request", {}),
  call("forbidden", {}),
  client.getPrompt({ name: "simple-prompt" }),
  call("trigger-long-running-operation", { duration: 1, steps: 2 }, { onprogress }),
]);
console.log(JSON.stringify({ task, sum, sampled, elicited, refused, prompt, progress }));
await client.close();
