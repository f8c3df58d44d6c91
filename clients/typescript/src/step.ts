/** An admitted step, from the start of its work to its outcome. */

import { ambient, type Place } from "./ambient.js";
import { namesOf } from "./checks.js";
import type { Connection } from "./connection.js";
import { FednodeError, InDoubt, invalid } from "./errors.js";
import type { Json } from "./json.js";
import { type Fields, hasRef } from "./node.js";
import { describe, ERROR_RESULT, INEXACT, RESULT, reportsError, sendOutcome } from "./outcomes.js";
import type { Run } from "./run.js";
import { isPlainObject, nearestForm } from "./values.js";

/** What a step's function is given. */
export interface Step<F = Fields> {
  readonly ref: string;
  /** A copy of its fields, exactly as they were judged. */
  readonly fields: F;
  /** The ref of its outcome, once it has ended. */
  readonly outcome: string | undefined;
  /** Adds fields to the outcome. */
  output(values: object): void;
  /** Labels the result and its descendants. It resolves once the peer has stored the labels. */
  label(...labels: string[]): Promise<void>;
}

/** Work inside a step may feed its result, so its labels must reach that. */
export function noteInside(place: Place | undefined, lineage: string, ref: string, old = ""): void {
  const inside = place?.steps.findLast((step) => step.lineage === lineage)?.inside;
  inside?.add(ref).delete(old);
}

interface Admission<F> {
  ref: string;
  name: string;
  fields: F;
  actor: string | undefined;
  /** Where its caller stood. */
  outer: Place | undefined;
  /** Throws if the work must not begin after all. No other code runs between the two. */
  check: () => void;
}

export class OpenStep<F = unknown> implements Step<F> {
  readonly ref: string;
  readonly fields: F;
  readonly lineage: string;
  readonly inside = new Set<string>();
  outcome: string | undefined;
  readonly #connection: Connection;
  readonly #admission: Admission<F>;
  readonly #place: Place;
  readonly #outputs = new Map<string, ReturnType<typeof nearestForm>>();
  readonly #labels = new Set<string>();
  readonly #labelling: Promise<unknown>[] = [];
  #isRunning = true;

  constructor(connection: Connection, run: Run, admission: Admission<F>) {
    this.ref = admission.ref;
    this.fields = admission.fields;
    this.lineage = run.lineage;
    this.#connection = connection;
    this.#admission = admission;
    this.#place = { run, steps: [...(admission.outer?.steps ?? []), this] };
    noteInside(admission.outer, this.lineage, this.ref);
  }

  output(values: object): void {
    this.#checkRunning();
    if (!isPlainObject(values)) throw invalid("outputs are a plain object, as in { hits: 0 }");
    if (INEXACT in values) throw invalid(`the field "${INEXACT}" has a reserved name`);
    for (const [name, value] of Object.entries(values)) this.#keep(name, value);
  }

  label(...given: string[]): Promise<void> {
    this.#checkRunning();
    const labels = namesOf("labels", given);
    for (const one of labels) this.#labels.add(one);
    const stored = this.#connection.call({
      path: "/v1/labels",
      body: { step: this.ref, labels },
      read: (answer) => hasRef(answer) || undefined,
      isOutcome: true,
    });
    const done = stored.then(() => {});
    // If the caller does not wait for it, the outcome still has the labels.
    this.#labelling.push(done.catch(() => {}));
    return done;
  }

  /** Runs the work, and returns its result once the outcome is durable. */
  async perform<T>(work: (step: Step<F>) => T): Promise<Awaited<T>> {
    const withdrawal = this.#withdrawal();
    if (withdrawal) await withdrawal;
    let result: Awaited<T>;
    try {
      result = await ambient.run(this.#place, work, this);
    } catch (error) {
      await this.#end("failed", describe(error));
      throw error;
    }
    this.#keep(RESULT, result);
    const isError = reportsError(this.#outputs.get(RESULT)?.form);
    await (isError ? this.#end("failed", ERROR_RESULT) : this.#end("ok"));
    return result;
  }

  /** Items are passed on as they come. The stream ends only once the outcome is durable. */
  async *stream<T>(work: (step: Step<F>) => AsyncIterable<T>): AsyncGenerator<T, void> {
    const withdrawal = this.#withdrawal();
    if (withdrawal) await withdrawal;
    const items: ReturnType<typeof nearestForm>[] = [];
    let failure: ReturnType<typeof describe> | undefined = {
      error: "the reader left before the end",
      error_type: "StreamClosed",
    };
    try {
      for await (const item of within(this.#place, () => work(this))) {
        // At once, since the reader may change it.
        items.push(nearestForm([item]));
        yield item;
      }
      failure = undefined;
    } catch (error) {
      failure = describe(error);
      throw error;
    } finally {
      const form = items.flatMap((item) => item.form as Json[]);
      this.#outputs.set(RESULT, { form, isExact: items.every((item) => item.isExact) });
      await this.#end(failure ? "failed" : "ok", failure);
    }
  }

  /** Work that never began is `interrupted`, so that its key may be used again. */
  #withdrawal(): Promise<never> | undefined {
    try {
      this.#admission.check();
      return undefined;
    } catch (error) {
      return this.#end("interrupted").then(() => Promise.reject(error));
    }
  }

  #checkRunning(): void {
    if (this.#isRunning) return;
    throw new FednodeError("closed", "the step is not running", "Call this inside its function.");
  }

  #keep(name: string, value: unknown): void {
    if (value !== undefined) this.#outputs.set(name, nearestForm(value));
  }

  async #end(status: string, failure: Fields = {}): Promise<void> {
    this.#isRunning = false;
    const { name, actor, outer } = this.#admission;
    const outputs = [...this.#outputs];
    const inexact = outputs.filter(([, one]) => !one.isExact).map(([field]) => field);
    const fields = {
      ...Object.fromEntries(outputs.map(([field, one]) => [field, one.form])),
      ...failure,
      ...(inexact.length ? { [INEXACT]: inexact } : {}),
    };
    const outcome = {
      step: this.ref,
      status,
      actor,
      labels: [...this.#labels],
      inside: [...this.inside],
    };
    await Promise.all(this.#labelling);
    try {
      this.outcome = await sendOutcome(this.#connection, outcome, fields);
    } catch (cause) {
      const did = status === "interrupted" ? "did not run" : "has run, and must not be repeated";
      const message = `${name} ${did}. Its outcome could not be recorded: ${describe(cause).error}`;
      throw new InDoubt(this.ref, message, { cause });
    }
    noteInside(outer, this.lineage, this.outcome, this.ref);
  }
}

/** A generator's code runs in its reader's context, unless each read is put back in its own. */
function within<T>(place: Place, open: () => AsyncIterable<T>): AsyncIterable<T> {
  const items = ambient.run(place, () => open()[Symbol.asyncIterator]());
  const iterator: AsyncIterator<T> = {
    next: () => ambient.run(place, () => items.next()),
    return: async () =>
      (await ambient.run(place, () => items.return?.())) ?? { done: true, value: undefined },
  };
  return { [Symbol.asyncIterator]: () => iterator };
}
