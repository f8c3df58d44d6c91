import { MockLanguageModelV3 } from "ai/test";

/** Makes these tool calls, one a turn, and so needs no key. Any real model can take its place. */
export function scriptedModel(calls: [name: string, input: object][]) {
  const usage = { inputTokens: {}, outputTokens: {} } as never;
  return new MockLanguageModelV3({
    async doGenerate() {
      const content = calls.splice(0, 1).map(([toolName, input]) => ({
        type: "tool-call" as const,
        toolCallId: `call-${calls.length}`,
        toolName,
        input: JSON.stringify(input),
      }));
      const unified = content.length ? "tool-calls" : "stop";
      return { content, finishReason: { unified, raw: undefined }, usage, warnings: [] };
    },
  });
}
