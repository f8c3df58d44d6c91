import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { createMCPClient, type MCPTransport } from "@ai-sdk/mcp";
import * as six from "ai";
import { convertArrayToReadableStream, MockLanguageModelV3 } from "ai/test";
import * as seven from "ai7";
import { govern } from "fednode/ai";
import { z } from "zod";
import {
  all,
  lastOutcome,
  never,
  newRun,
  nodesOf,
  refusalIn,
  story,
  treasurer,
} from "./support.js";

type Call = [name: string, input: unknown, more?: object];

/** Each turn makes its calls in parallel. */
function scripted(...turns: Call[][]) {
  let made = 0;
  const next = () => {
    const content = (turns.shift() ?? []).map(([toolName, input, more]) => ({
      type: "tool-call" as const,
      toolCallId: `call-${made++}`,
      toolName,
      input: JSON.stringify(input),
      ...more,
    }));
    const unified = content.length ? ("tool-calls" as const) : ("stop" as const);
    const usage = { inputTokens: {}, outputTokens: {} } as never;
    return { content, finishReason: { unified, raw: undefined }, usage, warnings: [] };
  };
  return new MockLanguageModelV3({
    doGenerate: async () => next(),
    doStream: async () => {
      const { content, ...finish } = next();
      return {
        stream: convertArrayToReadableStream([...content, { type: "finish" as const, ...finish }]),
      };
    },
  });
}

/** The tools' results, as the model was last given them. */
function toldTo(model: MockLanguageModelV3) {
  const prompt = [...model.doGenerateCalls, ...model.doStreamCalls].at(-1)?.prompt ?? [];
  return prompt
    .flatMap((message) => (message.role === "tool" ? message.content : []))
    .map((part) => JSON.stringify(part.type === "tool-result" && part.output));
}

const inputSchema = z.object({ amount: z.number() });
const anything = z.object({});

for (const [version, ai] of [
  [6, six],
  [7, seven as unknown as typeof six],
] as const) {
  const ask = { prompt: "Go.", stopWhen: ai.stepCountIs(9) };
  const wire = ai.tool({ inputSchema, execute: async ({ amount }) => `sent ${amount}` });

  describe(`AI SDK ${version}`, () => {
    test("parallel calls are judged one by one, and the model is told of a refusal", async () => {
      const run = newRun();
      const model = scripted([
        ["wire", { amount: 900 }],
        ["wire", { amount: 5000 }],
        ["wire", { amount: 900 }],
      ]);
      await ai.generateText({ ...ask, model, tools: govern({ wire }, { run }) });
      const [first, second, third] = toldTo(model);
      assert.match(`${first}${third}`, /sent 900.*sent 900/);
      assert.match(`${second}`, /error-text.*A wire above 1,000 needs an approval/);
      assert.deepEqual((await story(run)).sort(), ["ok", "ok", "refusal", "tool", "tool"]);
      assert.deepEqual((await nodesOf(run, "tool"))[0]?.fields, { amount: 900 });
    });

    test("one set of tools serves two runs at once, and none outside a run", async () => {
      const [tools, runs] = [govern({ wire }), [newRun(), newRun()]];
      const streams = runs.map((run, amount) =>
        run.enter(() => ai.streamText({ ...ask, model: scripted([["wire", { amount }]]), tools })),
      );
      await Promise.all(streams.map((stream) => stream.consumeStream()));
      for (const [amount, run] of runs.entries()) {
        assert.deepEqual(
          (await nodesOf(run)).map((node) => node.fields),
          [{ amount }, { result: `sent ${amount}` }],
        );
      }
      const model = scripted([["wire", { amount: 1 }]]);
      await ai.generateText({ ...ask, model, tools });
      assert.match(`${toldTo(model)}`, /error-text.*outside any run/);
    });

    test("a tool that streams is judged first, and recorded before the model is told", async () => {
      async function* execute({ amount }: { amount: number }) {
        assert.ok(amount < 1000);
        yield "sending";
        yield "sent";
      }
      for (const [work, early] of [
        [execute, 2],
        [(input: { amount: number }) => execute(input), 0],
      ] as const) {
        const run = newRun();
        const tools = govern({ wire: ai.tool({ inputSchema, execute: work }) }, { run });
        const model = scripted([["wire", { amount: 5000 }]], [["wire", { amount: 1 }]]);
        const parts = await all(ai.streamText({ ...ask, model, tools }).fullStream);
        assert.equal(
          parts.filter((part) => part.type === "tool-result" && part.preliminary).length,
          early,
        );
        assert.match(`${toldTo(model)}`, /needs an approval.*"value":"sent"/);
        assert.deepEqual(await story(run), ["refusal", "tool", "ok"]);
      }
    });

    test("a call waits for a person, unless it is aborted", async () => {
      const go = (run = newRun(), abortSignal?: AbortSignal) => {
        const model = scripted([["wire", { amount: 5000 }]]);
        return ai.generateText({
          ...ask,
          model,
          abortSignal,
          tools: govern({ wire }, { run, wait: 600 }),
        });
      };
      const [approved, aborted, stop] = [newRun(), newRun(), new AbortController()];
      const [paid, stopped] = [go(approved), go(aborted, stop.signal).catch(() => {})];
      await treasurer.approve(await refusalIn(approved));
      assert.equal((await paid).steps[0]?.toolResults[0]?.output, "sent 5000");
      await refusalIn(aborted);
      stop.abort();
      await stopped;
      assert.deepEqual(await story(aborted), ["refusal"]);
    });

    test("the SDK's own approval comes first, and does not stand for the peer's", async () => {
      const run = newRun();
      const tools = govern({ wire: { ...wire, needsApproval: true } }, { run });
      const model = scripted([["wire", { amount: 5000 }]]);
      const paused = await ai.generateText({ ...ask, model, tools });
      const asked = paused.content.find((part) => part.type === "tool-approval-request");
      assert.deepEqual(await story(run), []);
      const yes = {
        type: "tool-approval-response",
        approvalId: `${asked?.approvalId}`,
        approved: true,
      } as const;
      const messages = [...paused.response.messages, { role: "tool" as const, content: [yes] }];
      await ai.generateText({ model, tools, messages });
      assert.deepEqual(await story(run), ["refusal"]);
      assert.match(`${toldTo(model)}`, /needs an approval/);
    });

    test("a dynamic tool's labels restrict the next, and any input is judged", async () => {
      const run = newRun();
      const read = ai.dynamicTool({ inputSchema: z.string(), execute: async (input) => input });
      const mail = ai.tool({
        inputSchema: anything,
        execute: async (): Promise<string> => never(),
      });
      const dated = ai.tool({
        inputSchema: z.object({ on: z.string().transform((on) => new Date(on)) }),
        execute: async (): Promise<string> => never(),
      });
      const model = scripted([["read", "Ada"]], [["mail", {}]], [["dated", { on: "2026-01-01" }]]);
      const tools = govern({ read, mail, dated }, { run, labels: { read: ["pii"] } });
      await ai.generateText({ ...ask, model, tools });
      assert.match(`${toldTo(model)}`, /"Ada".*No mail after.*cannot be judged exactly/);
      assert.deepEqual((await nodesOf(run, "tool"))[0]?.fields, { input: "Ada" });
    });

    test("a provider's tool that was not declared stops the tools after it", async () => {
      const turns = (): Call[][] => [
        [
          ["search", {}, { providerExecuted: true, dynamic: true }],
          ["wire", { amount: 1 }],
        ],
        [["wire", { amount: 2 }]],
      ];
      const [unseen, declared, run] = [scripted(...turns()), scripted(...turns()), newRun()];
      await ai.generateText({ ...ask, model: unseen, tools: govern({ wire }, { run: newRun() }) });
      assert.match(`${toldTo(unseen)[1]}`, /error-text.*provider ran/);
      const tools = govern({ wire }, { run, ungated: ["search"], labels: { search: ["web"] } });
      await ai.generateText({ ...ask, model: declared, tools });
      assert.match(`${toldTo(declared)[1]}`, /sent 2/);
      assert.deepEqual((await nodesOf(run))[0]?.envelope.labels, ["bank.example:web"]);
    });
  });
}

test("a tool that cannot be judged must be named as ungated", () => {
  const provider = { type: "provider", args: {}, inputSchema: anything };
  const unjudged = [
    six.tool({ inputSchema }),
    { ...provider, id: "openai.web_search" },
    { ...provider, id: "openai.web_search", execute: never },
    { ...provider, id: "anthropic.bash_20250124" },
    { ...provider, id: "acme.computer", isProviderExecuted: true, execute: never },
  ];
  for (const tool of unjudged) {
    assert.throws(() => govern({ tool }), { code: "ungovernable" });
    assert.equal(govern({ tool }, { ungated: ["tool"] }).tool, tool);
  }
  const tools = govern({ bash: { ...provider, id: "anthropic.bash_20250124", execute: never } });
  assert.notEqual(tools.bash.execute, never);
  assert.throws(() => Object.assign(tools, { later: {} }), TypeError);
  assert.throws(() => govern(tools, { labels: { bush: ["pii"] } }), { code: "ungovernable" });
});

test("a tool that calls tools is judged as the SDK binds it", async () => {
  const run = newRun();
  const bound = seven.tool({ inputSchema, execute: async (): Promise<string> => never() });
  const value = { type: "local", bind: () => bound };
  const wire = Object.defineProperty({ ...bound }, "experimental_toolCaller", { value });
  const model = scripted([["wire", { amount: 5000 }]]);
  const tools = govern({ wire }, { run });
  await seven.generateText({
    prompt: "Go.",
    model: model as never,
    tools,
    experimental_toolCallers: {},
  });
  assert.deepEqual(await story(run), ["refusal"]);
});

test("an MCP client's tools are governed, and a result with isError is a failure", async () => {
  const called: unknown[] = [];
  const failure = { content: [{ type: "text", text: "closed today" }], isError: true };
  const results: Record<string, object> = {
    initialize: {
      protocolVersion: "2025-06-18",
      capabilities: { tools: {} },
      serverInfo: { name: "s", version: "1" },
    },
    "tools/list": { tools: [{ name: "wire", inputSchema: { type: "object" } }] },
    "tools/call": failure,
  };
  const transport: MCPTransport = {
    start: async () => {},
    close: async () => {},
    async send(message) {
      if (!("method" in message && "id" in message)) return;
      if (message.method === "tools/call") called.push(message.params?.arguments);
      this.onmessage?.({ jsonrpc: "2.0", id: message.id, result: { ...results[message.method] } });
    },
  };
  const run = newRun();
  // With two versions installed, the client and the SDK each have a copy of these types.
  const offered = (await (await createMCPClient({ transport })).tools()) as six.ToolSet;
  const tools = govern(offered, { run });
  const model = scripted([["wire", { amount: 5000 }]], [["wire", { amount: 1 }]]);
  await six.generateText({ prompt: "Go.", stopWhen: six.stepCountIs(9), model, tools });
  assert.deepEqual([called, await story(run)], [[{ amount: 1 }], ["refusal", "tool", "failed"]]);
  assert.deepEqual((await lastOutcome(run)).fields.result, failure);
  assert.match(`${toldTo(model)}`, /needs an approval.*closed today/);
});
