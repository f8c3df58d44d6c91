import { checkOptions } from "./checks.js";
import type { Connection } from "./connection.js";
import { invalid } from "./errors.js";
import { hasRef, type Node, nodeFrom } from "./node.js";

/** A ref, or anything that has one: a node, a step or a `Refused`. */
export type Referent = string | { readonly ref: string };

export interface Query {
  /** That run, and every run under it. */
  lineage?: string | undefined;
  kind?: string;
  name?: string;
  actor?: string;
  zone?: string;
  since?: Date | string;
  until?: Date | string;
  /** A size of the log. */
  at?: number;
  /** It needs `lineage`. */
  key?: string;
  pending?: "waiting" | "queued" | "overdue" | "running";
  ancestorsOf?: Referent;
  descendantsOf?: Referent;
  /** Only among so many of the run's newest nodes. */
  newest?: number;
}

const FILTERS = [
  ...["lineage", "kind", "name", "actor", "zone", "since", "until", "at", "key", "pending"],
  ...["ancestorsOf", "descendantsOf", "newest"],
];

export function refOf(given: Referent): string {
  const ref = hasRef(given) ? given.ref : given;
  if (typeof ref !== "string" || !ref) throw invalid("expected a ref, or an object that has one");
  return ref;
}

export function getNode(connection: Connection, ref: string): Promise<Node> {
  return connection.call({ path: `/v1/nodes/${encodeURIComponent(ref)}`, read: nodeFrom });
}

export async function* queryNodes(connection: Connection, query: Query): AsyncGenerator<Node> {
  checkOptions(query, FILTERS);
  const parameters = new URLSearchParams();
  for (const [name, value] of Object.entries(query)) {
    if (value === undefined) continue;
    const text = value instanceof Date ? value.toISOString() : hasRef(value) ? value.ref : value;
    parameters.set(name.replace("Of", "_of"), String(text));
  }
  for (;;) {
    const page = await connection.call({
      path: `/v1/nodes?${parameters}`,
      read: ({ nodes, next }) => {
        const rows = Array.isArray(nodes) ? nodes.map(nodeFrom) : [undefined];
        const isWhole = !rows.includes(undefined) && (next === null || typeof next === "string");
        return isWhole ? { nodes: rows as Node[], next } : undefined;
      },
    });
    yield* page.nodes;
    if (page.next === null) return;
    parameters.set("after", page.next);
  }
}
