/** Checks of what a caller passed, for programs that no type checker has seen. */

import { invalid } from "./errors.js";

/** A misspelt option must not cost a step its labels or its key. */
export function checkOptions(options: object, known: readonly string[]): void {
  if (typeof options !== "object" || options === null) throw invalid("options must be an object");
  const unknown = Object.keys(options).find((name) => !known.includes(name));
  if (unknown !== undefined) {
    throw invalid(`there is no option "${unknown}"`, `Use one of: ${known.join(", ")}.`);
  }
}

/** By the peer's rule, so that a bad label cannot cost an outcome. */
export function namesOf(what: string, given: readonly string[] = []): string[] {
  const isName = (one: unknown) => typeof one === "string" && /^[^\0\p{Cs}]{1,512}$/u.test(one);
  if (!Array.isArray(given) || ![...given].every(isName)) {
    throw invalid(`${what} must be a list of texts, each of 1 to 512 characters`);
  }
  return [...given];
}

export function secondsOf(what: string, given: number): number {
  if (typeof given !== "number" || !(given >= 0)) {
    throw invalid(`${what} is a number of seconds, 0 or more`);
  }
  return given;
}
