/** tests/typescript/test_client.py serves the peers, and names their folder. */

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import type { ServerResponse } from "node:http";
import { createServer, request } from "node:https";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import type { TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { connect, type Node, type Run } from "fednode";

const folder = process.env.FEDNODE_TEST_PEERS ?? assert.fail("Run `pytest tests/typescript`.");
export const file = (name: string) => join(folder, name);
export const token = JSON.parse(readFileSync(file("agent.token"), "utf8"));
export const bank = connect(file("agent.token"));
export const treasurer = connect(file("approver.token"));
export const vendor = connect(file("vendor.example"));

export const newRun = (peer = bank) => peer.run(`bank.example/tests/${randomUUID()}`);
export const never = (): never => assert.fail("it must not run");

export async function all<T>(items: AsyncIterable<T>): Promise<T[]> {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
}

export const nodesOf = (run: Run, kind?: string) => all(bank.query({ lineage: run.lineage, kind }));

/** Each node's kind, or an outcome's status. */
export async function story(run: Run): Promise<unknown[]> {
  return (await nodesOf(run)).map((one) => (one.kind === "outcome" ? one.record.status : one.kind));
}

export async function lastOutcome(run: Run): Promise<Node> {
  return (await nodesOf(run, "outcome")).at(-1) ?? assert.fail("there is no outcome");
}

export async function refusalIn(run: Run): Promise<Node> {
  for (;;) {
    for await (const refusal of treasurer.waiting(run.lineage)) return refusal;
    await sleep(20);
  }
}

export function tokenWith(changes: object): string {
  const path = file(`${randomUUID()}.token`);
  writeFileSync(path, JSON.stringify({ ...token, ...changes }));
  return path;
}

export interface Exchange {
  path: string;
  response: ServerResponse;
  /** Hands the request to the bank. What it returns sends the bank's answer on. */
  forward(): Promise<() => void>;
}

/** A token file that reaches the bank through `handle`. */
export async function relay(t: TestContext, handle: (exchange: Exchange) => unknown) {
  const pem = readFileSync(file("relay.pem"), "utf8");
  const server = createServer(
    { key: readFileSync(file("relay.key")), cert: pem },
    async (asked, response) => {
      const [body, path] = [await buffer(asked), asked.url ?? ""];
      const forward = async () => {
        const { host: _, ...headers } = asked.headers;
        const options = { method: asked.method, path, headers, ca: token.url_certificate };
        const [answer] = await once(request(token.url, options).end(body), "response");
        const bytes = await buffer(answer);
        return () => void response.writeHead(answer.statusCode).end(bytes);
      };
      await handle({ path, response, forward });
    },
  );
  await once(server.listen(0, "127.0.0.1"), "listening");
  const stop = () => server.close().closeAllConnections();
  t.after(stop);
  const url = `https://127.0.0.1:${(server.address() as AddressInfo).port}`;
  return { path: tokenWith({ url, url_certificate: pem }), url, stop };
}
