import type { Connection } from "./connection.js";
import { FednodeError, hasCode, Refused } from "./errors.js";
import type { Node } from "./node.js";
import { Run, type StepOptions } from "./run.js";

/** The delegate's side: a run under a delegation, which ends with a reply. */
export class Job extends Run {
  /** The delegation, its fields checked against its owner's log. */
  readonly request: Node;
  #hasReplied = false;

  /** @internal */
  constructor(connection: Connection, lineage: string, actor: string | undefined, request: Node) {
    super(connection, lineage, actor);
    this.request = request;
  }

  /** Ends the work. Only these fields reach the delegator. Pass it the `ref`. */
  reply(fields: object = {}, options: StepOptions = {}): Promise<{ ref: string }> {
    return this.#reply("done", fields, options);
  }

  refuse(fields: object = {}, options: StepOptions = {}): Promise<{ ref: string }> {
    return this.#reply("refused", fields, options);
  }

  fail(fields: object = {}, options: StepOptions = {}): Promise<{ ref: string }> {
    return this.#reply("failed", fields, options);
  }

  /** As `enter`. If `work` throws, it replies `refused` or `failed` with no field, and throws. */
  async perform<T>(work: (job: this) => T): Promise<Awaited<T>> {
    try {
      return await this.enter(work);
    } catch (error) {
      // Our other errors say nothing of the work, which another process may still finish.
      const isOfTheWork =
        !(error instanceof FednodeError) || hasCode(error, "refused", "declined", "step-failed");
      if (isOfTheWork && !this.#hasReplied) {
        // If the peer is away, the work's own error is the one to see.
        await (error instanceof Refused ? this.refuse() : this.fail()).catch(() => {});
      }
      throw error;
    }
  }

  async #reply(status: string, fields: object, options: StepOptions): Promise<{ ref: string }> {
    const reply = { delegation: this.request.ref, status };
    const sent = await this.commit("/v1/replies", reply, fields, options);
    this.#hasReplied = true;
    return sent;
  }
}
