import assert from "node:assert/strict";
import { copyFileSync, readFileSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { inspect } from "node:util";
import { connect, InDoubt } from "fednode";
import { file, lastOutcome, never, newRun, relay, story, token, tokenWith } from "./support.js";

const AT_ONCE = { retryFor: 0, recordFor: 0 };
const PATIENT = { retryFor: 600 };
const stepAt = (path: string, options = {}) =>
  newRun(connect(path, { ...AT_ONCE, ...options })).step("tool", "read", {}, never);

function assertNoSecret(value: unknown) {
  const shown = inspect(value, { depth: null, showHidden: true, getters: true });
  assert.ok(!shown.includes(token.secret.slice(-12)) && !shown.includes(token.secret.slice(0, 8)));
}

const failsWith = (code: string) => (error: { code: string }) => {
  assertNoSecret(error);
  assert.equal(error.code, code);
  return true;
};

test("nothing runs with no peer, no answer, a wrong certificate or a wrong secret", async (t) => {
  const silent = await relay(t, () => {});
  await assert.rejects(stepAt(silent.path, { timeout: 0.1 }), failsWith("unreachable"));
  await assert.rejects(stepAt(tokenWith({ url: silent.url })), failsWith("unpinned-certificate"));
  silent.stop();
  await assert.rejects(stepAt(silent.path), failsWith("unreachable"));
  await assert.rejects(
    stepAt(tokenWith({ secret: `${token.secret}x` })),
    failsWith("unauthenticated"),
  );
  const closed = connect(file("bank.example"));
  const run = newRun(closed);
  await run.step("tool", "read", {}, () => closed.close());
  await assert.rejects(run.step("tool", "read", {}, never), failsWith("closed"));
});

test("nothing runs on an answer that cannot be read", async (t) => {
  const admitted = '{"ref": "r", "replayed": false, "outcome": null}';
  const answers: [number, string][] = [
    [200, admitted],
    [302, admitted],
    [403, admitted],
    [201, ""],
    [201, "null"],
    [201, '{"ref": "r"}'],
    [201, admitted.slice(0, -1)],
    [201, admitted.replace("null", "7")],
    [502, `<html>Bearer ${token.secret}</html>`],
  ];
  let [status, body] = [0, ""];
  const { path } = await relay(t, ({ response }) => response.writeHead(status).end(body));
  for ([status, body] of answers) await assert.rejects(stepAt(path), failsWith("malformed"));
  [status, body] = [400, JSON.stringify({ code: "echo", message: token.secret })];
  await assert.rejects(stepAt(path), failsWith("echo"));
});

test("a step and an outcome whose answers are lost are stored once, and run once", async (t) => {
  let [requests, runs] = [0, 0];
  const { path } = await relay(t, async ({ forward, response }) => {
    const pass = await forward();
    if (requests++ % 2) pass();
    else response.destroy();
  });
  const run = newRun(connect(path, PATIENT));
  assert.equal(await run.step("tool", "wire", { amount: 1 }, () => ++runs), 1);
  assert.deepEqual([requests, await story(run)], [4, ["tool", "ok"]]);
  const keyed = (work: () => unknown) =>
    run.step("tool", "wire", { amount: 1 }, work, { key: "k" });
  // The inner call's answer is lost too, but it is not the one that was admitted.
  await keyed(() => assert.rejects(keyed(never), InDoubt));
  assert.deepEqual(await story(run), ["tool", "ok", "tool", "ok"]);
});

test("an outcome is resent while the peer is away", async (t) => {
  let tries = 0;
  const { path } = await relay(t, async ({ path, forward, response }) => {
    if (path === "/v1/outcomes" && ++tries < 3) response.writeHead(503).end();
    else (await forward())();
  });
  const run = newRun(connect(path, { retryFor: 0 }));
  await run.step("tool", "read", {}, () => 7);
  assert.deepEqual([tries, (await lastOutcome(run)).fields], [3, { result: 7 }]);
});

test("a result with no outcome is not handed on", async (t) => {
  const { path } = await relay(t, async ({ path, forward, response }) =>
    path === "/v1/outcomes" ? response.destroy() : (await forward())(),
  );
  const run = newRun(connect(path, AT_ONCE));
  await assert.rejects(
    run.step("tool", "read", {}, () => "private"),
    failsWith("in-doubt"),
  );
  assert.deepEqual(await story(run), ["tool"]);
});

test("a step that is aborted as it is admitted does not run, and is not left open", async (t) => {
  const stop = new AbortController();
  const { path } = await relay(t, async ({ forward }) => {
    stop.abort();
    (await forward())();
  });
  const run = newRun(connect(path));
  await assert.rejects(run.step("tool", "read", {}, never, { signal: stop.signal }), {
    name: "AbortError",
  });
  assert.deepEqual(await story(run), ["tool", "interrupted"]);
});

test("a token file that was written anew is read again", async () => {
  const path = tokenWith({ secret: "old" });
  const run = newRun(connect(path, PATIENT));
  copyFileSync(file("agent.token"), path);
  assert.equal(await run.step("tool", "read", {}, () => 1), 1);
});

test("a bad token file is named, and no secret is shown", async () => {
  const text = readFileSync(file("agent.token"), "utf8");
  const written = (content: string) => {
    const path = tokenWith({});
    writeFileSync(path, content);
    return path;
  };
  const bad = [
    ...[text, token.secret, file("missing")],
    ...[token.secret, text.slice(0, -9), "null", ""].map(written),
    ...[{ url: "" }, { url: token.url.replace("https", "http") }, { url_certificate: "" }].map(
      tokenWith,
    ),
    ...[{ secret: `${token.secret}\n` }, { type: "fednode-grant" }].map(tokenWith),
  ];
  for (const path of bad) assert.throws(() => connect(path), failsWith("bad-file"));
  assert.throws(() => connect(file("")), failsWith("not-a-peer"));

  const peer = connect(written(`\ufeff${text.replaceAll("\n", "\r\n")}`));
  const run = newRun(peer);
  await run.step("tool", "read", {}, (step) => assertNoSecret([peer, run, step]));
});
