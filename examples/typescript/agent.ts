/** The bank's agent. story.py starts it. */

import { createMCPClient } from "@ai-sdk/mcp";
import { Experimental_StdioMCPTransport as Stdio } from "@ai-sdk/mcp/mcp-stdio";
import { generateText, stepCountIs, tool } from "ai";
import { connect } from "fednode";
import { govern } from "fednode/ai";
import { z } from "zod";
import { scriptedModel } from "./model.js";

const [token, lineage, vendorUrl] = process.argv.slice(2);
const run = connect(token).run(lineage);

// npm's file server, unchanged. The proxy records its calls in the agent's own run.
const server = ["node_modules/.bin/mcp-server-filesystem", "files"];
const args = ["proxy", "--token", token, "--lineage", lineage, "--", ...server];
const env = process.env as Record<string, string>;
const files = await createMCPClient({ transport: new Stdio({ command: "fednode", args, env }) });

const screen = tool({
  description: "Asks the vendor whether a payee may be paid.",
  inputSchema: z.object({ payee: z.string() }),
  async execute(fields) {
    const order = await run.delegate("check", { to: "vendor.example", scope: ["lookup"], fields });
    const answer = await fetch(vendorUrl, { method: "POST", body: order.ref });
    return (await run.receive(await answer.text())).fields; // Proven, not just received.
  },
});

try {
  await generateText({
    model: scriptedModel([
      ["read_text_file", { path: "customers.csv" }],
      ["screen", { payee: "Acme" }],
    ]),
    prompt: "Screen our customers.",
    tools: { ...(await files.tools()), ...govern({ screen }, { run, wait: 120 }) },
    stopWhen: stepCountIs(5),
    onStepFinish({ content }) {
      for (const part of content) {
        if (part.type === "tool-error") console.log(`agent: ${part.error}`);
        if (part.type !== "tool-result") continue;
        const output = Object(part.output).structuredContent ?? part.output;
        console.log(`agent: ${part.toolName} gave ${JSON.stringify(output)}`);
      }
    },
  });
} finally {
  await files.close();
}
await run.close();
