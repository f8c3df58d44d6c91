/** Asks whether a step may run, and waits for a person if the caller wants that. */

import { randomUUID } from "node:crypto";
import type { Connection } from "./connection.js";
import { hasCode, Refused } from "./errors.js";
import type { JsonObject } from "./json.js";
import { hasRef } from "./node.js";

export interface Admitted {
  ref: string;
  /** It was on record under the caller's key, so it may have run. */
  isEarlier: boolean;
  outcome: { ref: string; status: string } | null;
}

export interface Asking {
  path: string;
  body: JsonObject;
  /** It may throw, to stop an attempt before it uses up an approval. */
  beforeEach: (() => void) | undefined;
  key: string | undefined;
  wait: number;
  signal: AbortSignal | undefined;
}

const MOST_HELD_SECONDS = 30;
// It was withdrawn before it ran, or an operator has said to run it again.
const UNFINISHED: unknown[] = ["interrupted", "retry"];

export async function admit(connection: Connection, asking: Asking): Promise<Admitted> {
  const deadline = performance.now() + 1000 * asking.wait;
  let { key } = asking;
  // A refusal whose wait is over, and which has not given way.
  let unmoved = "";
  for (;;) {
    asking.beforeEach?.();
    try {
      const admitted = await send(connection, asking, key);
      if (key === undefined || !UNFINISHED.includes(admitted.outcome?.status)) return admitted;
      // Python names the next attempt in the same way.
      key += "/again";
    } catch (error) {
      const waits = error instanceof Refused && error.approvable && error.deniedBy === undefined;
      if (!waits || error.ref === unmoved || performance.now() >= deadline) throw error;
      try {
        await approversOf(connection, error.ref, deadline, asking.signal);
        unmoved = error.ref;
      } catch (ended) {
        // It is judged again meanwhile, since a new policy may admit it.
        if (hasCode(ended, "still-waiting")) unmoved = "";
        else if (hasCode(ended, "already-recorded", "run-ended", "erased")) unmoved = error.ref;
        else throw ended;
      }
    }
  }
}

/** One long poll. It throws `Refused` after a denial, and else `still-waiting`. */
export function approversOf(
  connection: Connection,
  refusal: string,
  deadline: number,
  signal: AbortSignal | undefined,
): Promise<string[]> {
  const held = Math.max(0, Math.min(MOST_HELD_SECONDS, (deadline - performance.now()) / 1000));
  return connection.call({
    path: `/v1/approvals/${encodeURIComponent(refusal)}?wait=${held.toFixed(3)}`,
    read: ({ approved, approvers }) =>
      approved === true && Array.isArray(approvers) ? approvers.map(String) : undefined,
    held,
    signal,
  });
}

function send(connection: Connection, asking: Asking, key: string | undefined): Promise<Admitted> {
  const random = randomUUID();
  return connection.call({
    path: asking.path,
    body: {
      ...asking.body,
      ...(key === undefined ? { key: `~${random}` } : { key, sending: random }),
    },
    signal: asking.signal,
    read: (answer) => {
      const { replayed, outcome } = answer;
      const hasEnded = hasRef(outcome) && typeof outcome.status === "string";
      if (!hasRef(answer) || typeof replayed !== "boolean" || !(hasEnded || outcome === null)) {
        return undefined;
      }
      return {
        ref: answer.ref,
        // Nobody else knows what we made, so a replay of that follows our own lost answer.
        isEarlier: hasEnded || (replayed && key !== undefined && answer.same_sending !== true),
        outcome: outcome as Admitted["outcome"],
      };
    },
  });
}
