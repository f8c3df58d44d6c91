/** Governs the tools of Vercel's AI SDK, versions 6 and 7. It loads nothing of that SDK. */

import { currentRun } from "./ambient.js";
import { checkOptions, namesOf, secondsOf } from "./checks.js";
import { FednodeError, invalid } from "./errors.js";
import { isAsyncGenerator } from "./governed.js";
import { Run } from "./run.js";
import type { Step } from "./step.js";
import { exactFields, isPlainObject } from "./values.js";

export interface GovernOptions {
  /** With none, each call takes the enclosing run. */
  run?: Run;
  /** By a tool's name. Those of an ungated tool go on every call, since it may have run unseen. */
  labels?: Record<string, readonly string[]>;
  /** For how many seconds a refused call waits for a person, before the model is told. */
  wait?: number;
  /** The tools that may run with no gate here. */
  ungated?: readonly string[];
}

interface Call {
  abortSignal?: AbortSignal;
  messages?: { content?: unknown }[];
}

interface Tool {
  type?: string;
  id?: string;
  isProviderExecuted?: boolean;
  execute?: (input: unknown, call?: Call) => unknown;
  experimental_toolCaller?: { type: string; bind: (tools: object) => Tool };
}

// The provider defines these, but the model's call of one comes back to the program.
const RUN_BY_THE_CALLER = /\.(bash_|text_editor_|memory_|computer|local_shell|apply_patch|custom)/;

/**
 * Returns copies of the tools, each of whose calls is a step. A refused call does not run, and the
 * model gets the reason as a tool error. A tool that cannot be judged throws `ungovernable`.
 */
export function govern<Tools extends Record<string, object>>(
  tools: Tools,
  options: GovernOptions = {},
): Tools {
  checkOptions(options, ["run", "labels", "wait", "ungated"]);
  if (!isPlainObject(tools)) throw invalid("expected tools by name, as in govern({ wire })");
  const { run } = options;
  if (run !== undefined && !(run instanceof Run)) throw invalid("`run` comes from `peer.run`");
  const wait = secondsOf("wait", options.wait ?? 0);
  const ungated = namesOf("ungated", options.ungated);
  const labels = labelsByName(options.labels ?? {}, [...Object.keys(tools), ...ungated]);

  const gated = (name: string, tool: Tool): Tool => {
    const execute = executeOf(name, tool);
    const own = [name, ...ungated].flatMap((one) => labels.get(one) ?? []);
    const begin = (method: "step" | "stream", input: unknown, call?: Call) => {
      checkNoneRanUnseen(call, ungated);
      const isFields = isPlainObject(input);
      const work = ({ fields }: Step<Record<string, unknown>>): never => {
        const result = execute.call(tool, isFields ? fields : fields.input, call);
        return (method === "step" ? lastOf(result) : result) as never;
      };
      const fields = exactFields(isFields ? input : { input });
      const signal = call?.abortSignal;
      return (run ?? currentRun())[method]("tool", name, fields, work, {
        labels: own,
        wait,
        signal,
      });
    };
    const changes: Tool = {
      execute: isAsyncGenerator(execute)
        ? async function* (input, call) {
            yield* begin("stream", input, call) as AsyncGenerator;
          }
        : async (input, call) => begin("step", input, call),
    };
    // The SDK runs what `bind` returns in place of this tool.
    const caller = tool.experimental_toolCaller;
    if (caller?.type === "local") {
      changes.experimental_toolCaller = { ...caller, bind: (own) => gated(name, caller.bind(own)) };
    }
    const properties = [tool, changes].map((one) => Object.getOwnPropertyDescriptors(one));
    return Object.create(Object.getPrototypeOf(tool), Object.assign({}, ...properties));
  };

  const entries = Object.entries(tools).map(([name, tool]) => [
    name,
    ungated.includes(name) ? tool : gated(name, tool),
  ]);
  // A tool that was added later would have no gate.
  return Object.freeze(Object.fromEntries(entries));
}

function labelsByName(given: Record<string, readonly string[]>, names: string[]) {
  if (!isPlainObject(given)) throw invalid('labels are given by name, as in { read: ["pii"] }');
  const unknown = Object.keys(given).find((name) => !names.includes(name));
  if (unknown !== undefined) {
    throw new FednodeError("ungovernable", `no tool is named "${unknown}"`, "Correct `labels`.");
  }
  return new Map(Object.entries(given).map(([name, list]) => [name, namesOf("labels", list)]));
}

function executeOf(name: string, tool: Tool): NonNullable<Tool["execute"]> {
  // Version 6 does not say who runs a provider's tool, and ignores the `execute` of a hosted one.
  const isHosted = tool?.isProviderExecuted ?? !RUN_BY_THE_CALLER.test(tool?.id ?? "");
  if (tool?.type?.startsWith("provider") && isHosted) {
    throw ungovernable(`the model's provider runs "${name}", so it cannot be judged first`);
  }
  if (typeof tool?.execute !== "function") {
    throw ungovernable(`"${name}" has no \`execute\`, so what runs it cannot be judged here`);
  }
  return tool.execute;
}

/** A model's own settings can give it tools that are in no tool set. */
function checkNoneRanUnseen(call: Call | undefined, ungated: string[]): void {
  for (const { content } of call?.messages ?? []) {
    for (const part of Array.isArray(content) ? content : []) {
      if (part.type === "tool-call" && part.providerExecuted && !ungated.includes(part.toolName)) {
        throw ungovernable(`the model's provider ran "${part.toolName}" unjudged, so no tool runs`);
      }
    }
  }
}

function ungovernable(message: string): FednodeError {
  return new FednodeError("ungovernable", message, "Remove it, or name it in `ungated`.");
}

/** For a plain function that returns a stream. The model sees only the last item of any stream. */
async function lastOf(result: unknown): Promise<unknown> {
  if (typeof Object(result)[Symbol.asyncIterator] !== "function") return result;
  let last: unknown;
  for await (last of result as AsyncIterable<unknown>);
  return last;
}
