import { fileURLToPath } from "node:url";
import { approversOf } from "./admission.js";
import { checkOptions, secondsOf } from "./checks.js";
import { Connection, type ConnectOptions } from "./connection.js";
import { hasCode, invalid, Refused } from "./errors.js";
import { Job } from "./job.js";
import { hasRef, type Node, nodeFrom } from "./node.js";
import { getNode, type Query, queryNodes, type Referent, refOf } from "./reading.js";
import { Run } from "./run.js";

export interface AnswerOptions {
  /** A token fixes it. */
  actor?: string;
  note?: string;
}

export type Answer =
  | { approved: true; approvers: string[] }
  | { approved: false; deniedBy: string | undefined; note: string | undefined };

/** Reaches a served peer, by a token file or by its directory, which gives all rights. */
export function connect(where: string | URL, options: ConnectOptions = {}): Peer {
  const path = where instanceof URL ? fileURLToPath(where) : where;
  if (typeof path !== "string") throw invalid("expected the path of a token file or a directory");
  return new Peer(new Connection(path, options));
}

export class Peer {
  readonly partition: string;
  readonly #connection: Connection;

  /** @internal */
  constructor(connection: Connection) {
    this.#connection = connection;
    this.partition = connection.partition;
  }

  /** The run of that lineage, whether it is new or not. */
  run(lineage: string, options: { actor?: string } = {}): Run {
    checkOptions(options, ["actor"]);
    return new Run(this.#connection, lineage, options.actor);
  }

  /** Takes on a delegation, once it is proven. */
  async accept(delegation: Referent, options: { actor?: string } = {}): Promise<Job> {
    checkOptions(options, ["actor"]);
    return this.#connection.call({
      path: "/v1/jobs",
      body: { delegation: refOf(delegation) },
      status: 200,
      read: ({ lineage, request }) => {
        const order = nodeFrom(request);
        if (!order || typeof lineage !== "string") return undefined;
        const actor = options.actor ?? (String(order.record.actor ?? "") || undefined);
        return new Job(this.#connection, lineage, actor, order);
      },
    });
  }

  async get(node: Referent): Promise<Node> {
    return getNode(this.#connection, refOf(node));
  }

  /** The matching nodes, in the log's order. */
  query(query: Query = {}): AsyncGenerator<Node> {
    return queryNodes(this.#connection, query);
  }

  /** The refusals that wait for an approval. */
  waiting(lineage?: string): AsyncGenerator<Node> {
    return this.query({ lineage, pending: "waiting" });
  }

  /** Admits one retry of exactly what was refused. */
  approve(refusal: Referent, options: AnswerOptions = {}): Promise<{ ref: string }> {
    return this.#answer("/v1/approvals", refusal, options);
  }

  /** Ends a refusal's wait for good. The agent is told the note. */
  deny(refusal: Referent, options: AnswerOptions = {}): Promise<{ ref: string }> {
    return this.#answer("/v1/denials", refusal, options);
  }

  /** Throws `still-waiting` after `timeout` seconds. By default it waits for ever. */
  async waitForAnswer(
    refusal: Referent,
    options: { timeout?: number; signal?: AbortSignal } = {},
  ): Promise<Answer> {
    checkOptions(options, ["timeout", "signal"]);
    const deadline = performance.now() + 1000 * secondsOf("timeout", options.timeout ?? Infinity);
    for (const ref = refOf(refusal); ; ) {
      try {
        const approvers = await approversOf(this.#connection, ref, deadline, options.signal);
        return { approved: true, approvers };
      } catch (error) {
        if (error instanceof Refused) {
          return { approved: false, deniedBy: error.deniedBy, note: error.note };
        }
        if (!hasCode(error, "still-waiting") || performance.now() >= deadline) throw error;
      }
    }
  }

  /** No further step begins. A program need not call it to exit. */
  close(): void {
    this.#connection.close();
  }

  async #answer(path: string, refusal: Referent, options: AnswerOptions): Promise<{ ref: string }> {
    checkOptions(options, ["actor", "note"]);
    return this.#connection.call({
      path,
      body: { refusal: refOf(refusal), ...options },
      once: true,
      read: (answer) => (hasRef(answer) ? { ref: answer.ref } : undefined),
    });
  }
}
