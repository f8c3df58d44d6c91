import type { Node } from "./node.js";

/** The base of every error. Its `code` is stable, and the same as in Python. */
export class FednodeError extends Error {
  readonly code: string;
  readonly remedy: string;

  constructor(code: string, message: string, remedy: string, options?: ErrorOptions) {
    super(message, options);
    this.name = new.target.name;
    this.code = code;
    this.remedy = remedy;
  }
}

export interface RefusalBody {
  message: string;
  remedy: string;
  ref: string;
  rules: string[];
  reason: string;
  approvable: boolean;
  denied_by?: string;
  note?: string;
}

/** The step did not run. The message is fit to show a model or a person. */
export class Refused extends FednodeError {
  /** The stored refusal, which `approve` and `deny` take. */
  readonly ref: string;
  readonly rules: readonly string[];
  readonly reason: string;
  /** An approval would have admitted it. */
  readonly approvable: boolean;
  readonly deniedBy: string | undefined;
  readonly note: string | undefined;

  constructor(body: RefusalBody) {
    super("refused", body.message, body.remedy);
    this.ref = body.ref;
    this.rules = body.rules;
    this.reason = body.reason;
    this.approvable = body.approvable;
    this.deniedBy = body.denied_by;
    this.note = body.note;
  }
}

/** The delegate refused or failed. */
export class Declined extends FednodeError {
  /** The delegation's outcome, with the reply's proven fields. */
  readonly outcome: Node;
  readonly status: string;

  constructor(outcome: Node) {
    const status = String(outcome.record.status);
    const message = `the delegate replied "${status}" to ${outcome.name}`;
    super("declined", message, "Read the fields of its outcome, and go on without the result.");
    this.outcome = outcome;
    this.status = status;
  }
}

/** A step was admitted and may have taken effect, but has no outcome. */
export class InDoubt extends FednodeError {
  readonly ref: string;

  constructor(ref: string, message: string, options?: ErrorOptions) {
    const remedy = "Find out whether the step took effect, and record that with `fednode resolve`.";
    super("in-doubt", message, remedy, options);
    this.ref = ref;
  }
}

/** The recorded failure of a step whose key was used again. */
export class StepFailed extends FednodeError {
  readonly errorType: string;

  constructor(message: string, errorType: string) {
    super("step-failed", message, "Handle it as you did then, or retry with a new key.");
    this.errorType = errorType;
  }
}

export function invalid(message: string, remedy = "Correct it, and call again."): FednodeError {
  return new FednodeError("invalid-input", message, remedy);
}

export function hasCode(error: unknown, ...codes: string[]): error is FednodeError {
  return error instanceof FednodeError && codes.includes(error.code);
}
