/** A run: the steps of one lineage, and the delegations that leave it. */

import { isDeepStrictEqual, types } from "node:util";
import { type Admitted, admit } from "./admission.js";
import { ambient } from "./ambient.js";
import { checkOptions, namesOf, secondsOf } from "./checks.js";
import type { Connection } from "./connection.js";
import { Declined, InDoubt, invalid } from "./errors.js";
import type { JsonObject } from "./json.js";
import { type Node, nodeFrom, withEncodings } from "./node.js";
import { recordedFailure, recordedResult } from "./outcomes.js";
import { getNode, type Referent, refOf } from "./reading.js";
import { noteInside, OpenStep, type Step } from "./step.js";
import { exactFields } from "./values.js";

export type StepKind = "prompt" | "tool";

export interface StepOptions {
  /** A step with this key runs at most once in its run. It is permanent, so put no value in it. */
  key?: string | undefined;
  labels?: readonly string[] | undefined;
  /** For how many seconds a refused step waits for a person. */
  wait?: number | undefined;
  /** Stops a step that has not begun. */
  signal?: AbortSignal | undefined;
  actor?: string | undefined;
  /** It then has only their labels, and not its run's. A `Step` stands for its outcome. */
  parents?: readonly Referent[] | undefined;
  clears?: readonly string[] | undefined;
  zone?: string | undefined;
  shareWith?: readonly string[] | undefined;
}

export interface DelegationOptions extends StepOptions {
  /** The delegate's partition. With none, the delegate is an agent of this one. */
  to?: string;
  /** Globs of the names that the delegate's steps may have. */
  scope?: readonly string[];
  fields?: object;
  /** The actor there. */
  delegate?: string;
  /** A time, or a span such as "1h". */
  expires?: Date | string;
}

const OPTIONS = [
  ...["key", "labels", "wait", "signal", "actor"],
  ...["parents", "clears", "zone", "shareWith"],
];

export class Run {
  readonly lineage: string;
  /** Its steps' default actor. */
  readonly actor: string | undefined;
  readonly #connection: Connection;

  /** @internal */
  constructor(connection: Connection, lineage: string, actor: string | undefined) {
    this.#connection = connection;
    this.lineage = lineage;
    this.actor = actor;
  }

  /** Calls `work` with this as the enclosing run, which governed functions and tools join. */
  enter<T>(work: (run: this) => T): T {
    return ambient.run({ run: this, steps: ambient.getStore()?.steps ?? [] }, work, this);
  }

  /** Runs `work` only once the step is admitted. What it returns is the outcome's `result`. */
  async step<F extends object, T>(
    kind: StepKind,
    name: string,
    fields: F,
    work: (step: Step<F>) => T,
    options: StepOptions = {},
  ): Promise<Awaited<T>> {
    if (typeof work !== "function" || types.isGeneratorFunction(work)) {
      const remedy = "Give an async generator to `run.stream`.";
      throw invalid("a step takes a function that is not a generator", remedy);
    }
    const begun = await this.#prepare(kind, name, fields, options)();
    if (begun instanceof OpenStep) return begun.perform(work);
    const failure = recordedFailure(begun);
    if (failure) throw failure;
    return recordedResult(begun) as Awaited<T>;
  }

  /** A step that is judged at its first read. The outcome's `result` is the list of its items. */
  stream<F extends object, T>(
    kind: StepKind,
    name: string,
    fields: F,
    work: (step: Step<F>) => AsyncIterable<T>,
    options: StepOptions = {},
  ): AsyncGenerator<T, void> {
    const begin = this.#prepare(kind, name, fields, options);
    return (async function* () {
      const begun = await begin();
      if (begun instanceof OpenStep) return yield* begun.stream(work);
      const items = recordedResult(begun) ?? [];
      yield* (Array.isArray(items) ? items : [items]) as T[];
      const failure = recordedFailure(begun);
      if (failure) throw failure;
    })();
  }

  /** Moves into another zone, through the policy's gate. */
  transition(to: string, fields: object = {}, options: StepOptions = {}): Promise<{ ref: string }> {
    const step = { kind: "zone_transition", name: `to-${to}`, record: { destination: to } };
    return this.commit("/v1/steps", { lineage: this.lineage, ...step }, fields, options);
  }

  /** Hands `fields` to another partition or agent. Pass it the `ref`. */
  async delegate(name: string, options: DelegationOptions = {}): Promise<{ ref: string }> {
    const { to, scope, fields = {}, delegate, expires, ...rest } = options;
    const order = {
      lineage: this.lineage,
      name,
      to,
      delegate,
      scope: scope === undefined ? undefined : namesOf("scope", scope),
      expires: expires instanceof Date ? expires.toISOString() : expires,
    };
    return this.commit("/v1/delegations", order, fields, rest);
  }

  /**
   * Records a reply as its delegation's outcome, and returns that, with the proven fields. Given
   * the delegation, it asks the delegate's peer. Throws `Declined` if the delegate refused or failed.
   */
  async receive(reply: Referent): Promise<Node> {
    const body = { ref: refOf(reply) };
    const outcome = await this.#connection.call({ path: "/v1/results", body, read: nodeFrom });
    if (outcome.lineage !== this.lineage) {
      throw invalid(`${body.ref} answers a delegation of ${outcome.lineage}`);
    }
    noteInside(ambient.getStore(), this.lineage, outcome.ref);
    if (outcome.record.status !== "ok") throw new Declined(outcome);
    return outcome;
  }

  /** Ends the run for good: any later step in its lineage is refused. */
  close(status = "done", fields: object = {}): Promise<{ ref: string }> {
    const step = { lineage: this.lineage, kind: "close", name: "close", record: { status } };
    return this.commit("/v1/steps", step, fields, { key: "~close" });
  }

  /** @internal A step with no work of its own. */
  protected async commit(
    path: string,
    step: JsonObject,
    fields: object,
    options: StepOptions,
  ): Promise<{ ref: string }> {
    const { ref } = await this.#asking(path, step, exactFields(fields), options)();
    noteInside(ambient.getStore(), this.lineage, ref);
    return { ref };
  }

  /** Copies the fields now. What it returns gives a step to run, or the outcome of one that ran. */
  #prepare<F extends object>(kind: StepKind, name: string, given: F, options: StepOptions) {
    if (kind !== "prompt" && kind !== "tool") throw invalid('a kind is "prompt" or "tool"');
    const [fields, outer] = [exactFields(given), ambient.getStore()];
    // The work may use the caller's own object, and not our copy.
    const checkUnchanged = () => {
      if (isDeepStrictEqual(exactFields(given), fields)) return;
      throw invalid(`the fields of ${name} changed while it was judged`, "Pass a copy.");
    };
    const step = { lineage: this.lineage, kind, name };
    const ask = this.#asking("/v1/steps", step, fields, options, checkUnchanged);
    const { signal, actor = this.actor } = options;

    return async (): Promise<OpenStep<F> | Node> => {
      const { ref, isEarlier, outcome } = await ask();
      if (outcome) {
        noteInside(outer, this.lineage, outcome.ref);
        return getNode(this.#connection, outcome.ref);
      }
      if (isEarlier) throw new InDoubt(ref, `${name} was admitted as ${ref}, and has no outcome`);
      const check = () => {
        signal?.throwIfAborted();
        checkUnchanged();
      };
      const admission = { ref, name, fields: fields as F, actor, outer, check };
      return new OpenStep(this.#connection, this, admission);
    };
  }

  #asking(
    path: string,
    step: JsonObject,
    fields: Node["fields"],
    options: StepOptions,
    beforeEach?: () => void,
  ): () => Promise<Admitted> {
    checkOptions(options, OPTIONS);
    const { key, signal, zone, actor = this.actor } = options;
    const wait = secondsOf("wait", options.wait ?? 0);
    const parents = options.parents?.map(
      (one) => (one instanceof OpenStep && one.outcome) || refOf(one),
    );
    const body = {
      ...step,
      ...withEncodings(fields),
      actor,
      zone,
      parents,
      labels: namesOf("labels", options.labels),
      clears: options.clears && namesOf("clears", options.clears),
      share_with: options.shareWith && namesOf("shareWith", options.shareWith),
    };
    return () => admit(this.#connection, { path, body, key, wait, signal, beforeEach });
  }
}
