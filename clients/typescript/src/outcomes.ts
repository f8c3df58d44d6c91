/** How a step's end is recorded, and what that record gives a second run. */

import { inspect, types } from "node:util";
import type { Connection } from "./connection.js";
import { FednodeError, hasCode, StepFailed } from "./errors.js";
import { type JsonObject, writeJson } from "./json.js";
import { type Fields, hasRef, type Node, withEncodings } from "./node.js";
import { typeName } from "./values.js";

export const RESULT = "result";
/** Lists the fields that only resemble their values, so that none is given to a second run. */
export const INEXACT = "inexact";
export const ERROR_RESULT = { error: "the result reports an error", error_type: "ErrorResult" };

// The peer's limit on a node's fields.
const MOST_BYTES = 64 * 2 ** 20;
const SMALL_BYTES = 4096;

/** The fields of a failed outcome, for anything that can be thrown. */
export function describe(error: unknown): { error: string; error_type: string } {
  try {
    if (error instanceof StepFailed) return { error: error.message, error_type: error.errorType };
    if (error instanceof Error || types.isNativeError(error)) {
      return { error: String(error.message), error_type: String(error.name) };
    }
    const text = typeof error === "string" ? error : inspect(error, { breakLength: Infinity });
    return { error: text, error_type: typeName(error) };
  } catch {
    // The error's own code failed, and the failure must still be recorded.
    return { error: "", error_type: "unknown" };
  }
}

/** As an MCP tool's result does with `isError`. */
export function reportsError(form: unknown): boolean {
  return typeof form === "object" && form !== null && Reflect.get(form, "isError") === true;
}

/** Returns its ref once it is durable. Fields that are too large give way. */
export async function sendOutcome(
  connection: Connection,
  outcome: JsonObject,
  fields: Fields,
): Promise<string> {
  const send = (given: Fields) =>
    connection.call({
      path: "/v1/outcomes",
      body: { ...outcome, ...withEncodings(given) },
      read: (answer) => (hasRef(answer) ? answer.ref : undefined),
      isOutcome: true,
    });
  if (sizeOf(fields) <= MOST_BYTES) {
    try {
      return await send(fields);
    } catch (error) {
      if (!hasCode(error, "limit-exceeded", "invalid-input")) throw error;
    }
  }
  const large = Object.entries(fields).filter(
    ([name, one]) => sizeOf({ [name]: one }) > SMALL_BYTES,
  );
  const standIns = large.map(([name]) => [name, "<a value too large to store>"]);
  const inexact = [...new Set([...inexactIn(fields), ...large.map(([name]) => name)])];
  return send({ ...fields, ...Object.fromEntries(standIns), [INEXACT]: inexact });
}

/** The result on record. It throws if that is not exactly what the step gave. */
export function recordedResult(outcome: Node): unknown {
  const remedy = "Start a new run, with a new lineage.";
  if (outcome.erased.length) {
    const message = `"${outcome.erased[0]}" of ${outcome.ref} was erased, so it cannot be resumed`;
    throw new FednodeError("erased", message, remedy);
  }
  const isInexact =
    outcome.encodings[RESULT] === "repr" ||
    inexactIn(outcome.fields).includes(RESULT) ||
    outcome.withheld.includes(RESULT);
  if (isInexact) {
    const message = `only a likeness of the result is on record, in ${outcome.ref}`;
    throw new FednodeError("not-resumable", message, remedy);
  }
  return outcome.fields[RESULT];
}

/** Undefined also for a failure that the function returned, and did not throw. */
export function recordedFailure({ record, fields }: Node): StepFailed | undefined {
  const type = String(fields.error_type ?? "");
  const wasReturned = type.endsWith(ERROR_RESULT.error_type) && RESULT in fields;
  if (record.status === "ok" || wasReturned) return undefined;
  return new StepFailed(String(fields.error ?? `the step ended as ${record.status}`), type);
}

function inexactIn(fields: Fields): string[] {
  const names = fields[INEXACT];
  return Array.isArray(names) ? names.map(String) : [];
}

function sizeOf(fields: Fields): number {
  try {
    return Buffer.byteLength(writeJson(withEncodings(fields)));
  } catch {
    // It is longer than any string can be.
    return Infinity;
  }
}
