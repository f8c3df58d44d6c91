import type { Json, JsonObject } from "./json.js";

export type Fields = Record<string, Json | Uint8Array>;

/** As `fednode query --json` prints it, but a field of raw bytes is a `Uint8Array`. */
export interface Node {
  ref: string;
  kind: string;
  lineage: string;
  seq: number;
  name: string;
  actor: string;
  zone: string;
  time: string;
  parents: string[];
  under: string | null;
  observed: boolean;
  fields: Fields;
  /** `repr` marks a field whose text stands for what JSON cannot hold. */
  encodings: Record<string, "base64" | "repr">;
  withheld: string[];
  erased: string[];
  record: JsonObject;
  decision: JsonObject | null;
  outcome: { ref: string; status: string } | null;
  envelope: { depth: number; zones: string[]; partitions: string[]; labels: string[] };
}

export function isObject(value: unknown): value is JsonObject {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

export function hasRef(value: unknown): value is JsonObject & { ref: string } {
  return isObject(value) && typeof value.ref === "string" && value.ref !== "";
}

/** Undefined if the row is no node. */
export function nodeFrom(row: unknown): Node | undefined {
  if (!hasRef(row) || ![row.fields, row.record, row.encodings].every(isObject)) return undefined;
  const node = row as unknown as Node;
  for (const [name, value] of Object.entries(node.fields)) {
    if (node.encodings[name] === "base64") node.fields[name] = Buffer.from(String(value), "base64");
  }
  return node;
}

/** The keys of a request that carry fields. */
export function withEncodings(fields: Fields): JsonObject {
  const entries = Object.entries(fields);
  const raw = entries.filter(([, value]) => value instanceof Uint8Array);
  const written = entries.map(([name, value]) => [
    name,
    value instanceof Uint8Array ? Buffer.from(value).toString("base64") : value,
  ]);
  return {
    fields: Object.fromEntries(written),
    encodings: raw.length ? Object.fromEntries(raw.map(([name]) => [name, "base64"])) : undefined,
  };
}
