/** Which run, and which step, the calling code is in. It never guesses. */

import { AsyncLocalStorage } from "node:async_hooks";
import { FednodeError } from "./errors.js";
import type { Run } from "./run.js";
import type { OpenStep } from "./step.js";

export interface Place {
  run: Run;
  /** The enclosing steps, of any run. */
  steps: readonly OpenStep[];
}

export const ambient = new AsyncLocalStorage<Place>();

/** The enclosing run. Outside one it throws `no-run`. */
export function currentRun(): Run {
  const place = ambient.getStore();
  if (place) return place.run;
  const message = "this was called outside any run, and did not run";
  throw new FednodeError("no-run", message, "Call it inside `run.enter(...)`.");
}
