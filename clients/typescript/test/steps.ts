import assert from "node:assert/strict";
import { test } from "node:test";
import { currentRun, Declined, governed, InDoubt, Refused, type Step } from "fednode";
import {
  all,
  bank,
  lastOutcome,
  never,
  newRun,
  nodesOf,
  refusalIn,
  story,
  treasurer,
  vendor,
} from "./support.js";

const [SMALL, BIG] = [{ amount: 900 }, { amount: 5000 }];

test("a step is on record before it runs, and its outcome before it returns", async () => {
  const run = newRun();
  const result = await run.step("tool", "wire", SMALL, async (wire) => {
    assert.deepEqual((await bank.get(wire)).fields, SMALL);
    wire.output({ fee: 2 });
    return "TX-1";
  });
  await run.transition("payments");
  await run.close();
  const [step, outcome, moved] = await nodesOf(run);
  assert.equal(result, "TX-1");
  assert.deepEqual([step?.actor, outcome?.fields], ["clerk", { fee: 2, result: "TX-1" }]);
  assert.deepEqual([moved?.zone, moved?.parents], ["payments", [outcome?.ref]]);
  await assert.rejects(run.step("tool", "wire", SMALL, never), Refused);
});

test("a refused step runs once it is approved, and only once", async () => {
  const run = newRun();
  const refused = await run.step("tool", "wire", BIG, never).catch((error: Refused) => error);
  assert.deepEqual([refused.rules, refused.approvable], [["big-wire"], true]);
  assert.equal(refused.reason, "A wire above 1,000 needs an approval.");
  await assert.rejects(bank.approve(refused), { code: "forbidden" });
  await assert.rejects(bank.waitForAnswer(refused, { timeout: 0 }), { code: "still-waiting" });
  await treasurer.approve(refused);
  assert.deepEqual(await bank.waitForAnswer(refused), { approved: true, approvers: ["treasurer"] });
  await assert.rejects(run.step("tool", "wire", { amount: 5001 }, never), Refused);
  assert.equal(await run.step("tool", "wire", BIG, () => "sent"), "sent");
  await assert.rejects(run.step("tool", "wire", BIG, never), Refused);
});

for (const key of [undefined, "invoice-7"]) {
  test(`a step waits for an approval, with the key ${key}`, async () => {
    const run = newRun();
    const sent = run.step("tool", "wire", BIG, () => "sent", { wait: 600, key });
    await treasurer.approve(await refusalIn(run));
    assert.equal(await sent, "sent");
    if (key) assert.equal(await run.step("tool", "wire", BIG, never, { key }), "sent");
    assert.deepEqual(await story(run), ["refusal", "approval", "tool", "ok"]);
  });
}

test("one approval admits one of two equal steps that wait", async () => {
  const run = newRun();
  const send = () =>
    run.step("tool", "wire", BIG, () => "sent", { wait: 600 }).catch(() => "denied");
  const both = [send(), send()];
  await treasurer.approve(await refusalIn(run));
  await Promise.race(both);
  await treasurer.deny(await refusalIn(run));
  assert.deepEqual((await Promise.all(both)).sort(), ["denied", "sent"]);
});

test("a wait ends with a denial, the time or a signal", async () => {
  const [run, stop] = [newRun(), new AbortController()];
  await assert.rejects(run.step("tool", "wire", BIG, never, { wait: 0.05 }), Refused);
  const aborted = run.step("tool", "wire", BIG, never, { wait: 600, signal: stop.signal });
  const denial = { deniedBy: "treasurer", note: "Too much." };
  const denied = assert.rejects(run.step("tool", "wire", BIG, never, { wait: 600 }), denial);
  stop.abort();
  await assert.rejects(aborted, { name: "AbortError" });
  const refusal = await refusalIn(run);
  await treasurer.deny(refusal, { note: "Too much." });
  await denied;
  assert.deepEqual(await bank.waitForAnswer(refusal), { approved: false, ...denial });
  assert.equal((await nodesOf(run, "refusal")).length, 1);
});

test("a key on record gives its result, its failure or a doubt", async () => {
  const run = newRun();
  const step = (key: string, work: () => unknown) => run.step("tool", "wire", SMALL, work, { key });
  for (const [key, result] of Object.entries({
    a: { id: 1 },
    b: undefined,
    c: { isError: true },
  })) {
    await step(key, () => result);
    assert.deepEqual(await step(key, never), result);
  }
  await assert.rejects(
    step("d", () => Promise.reject(new RangeError("no funds"))),
    RangeError,
  );
  await assert.rejects(step("d", never), {
    code: "step-failed",
    message: "no funds",
    errorType: "RangeError",
  });
  await step("e", () => assert.rejects(step("e", never), InDoubt));
  await step("f", () => new Date(0));
  await assert.rejects(step("f", never), { code: "not-resumable" });
  await assert.rejects(run.step("tool", "wire", { amount: 1 }, never, { key: "a" }), {
    code: "key-conflict",
  });
});

test("of parallel steps with one key, one runs", async () => {
  const run = newRun();
  let runs = 0;
  const step = () => run.step("tool", "wire", SMALL, () => ++runs, { key: "once" });
  await Promise.allSettled([step(), step(), step()]);
  assert.equal(runs, 1);
});

test("a result's label reaches its run, and the enclosing step", async () => {
  const run = newRun();
  const read = () => run.step("tool", "read", {}, (step) => step.label("pii"));
  const outer = await run.step("tool", "outer", {}, async (step) => {
    await read();
    await assert.rejects(run.step("tool", "mail", {}, never), Refused);
    return step;
  });
  assert.throws(() => outer.label("late"), { code: "closed" });
  assert.throws(() => outer.output({ late: true }), { code: "closed" });
  await assert.rejects(run.step("tool", "mail", {}, never), Refused);
  await assert.rejects(run.step("tool", "mail", {}, never, { parents: [outer] }), Refused);
  await run.step("tool", "mail", {}, () => {}, { parents: [outer.ref] });
});

test("a result whose labels are wrong is not handed on", async () => {
  const run = newRun();
  for (const labels of [["pii"], "", undefined]) {
    const read = run.step("tool", "read", {}, (step) => {
      void step.label(labels as never);
      return "Ada";
    });
    await assert.rejects(read, { code: "invalid-input" });
    assert.deepEqual(Object.keys((await lastOutcome(run)).fields), ["error", "error_type"]);
  }
});

test("a misspelt option is no silent loss", async () => {
  for (const options of [
    { label: ["pii"] },
    { labels: "pii" },
    { wait: Number.NaN },
    { key: "" },
  ]) {
    await assert.rejects(newRun().step("tool", "read", {}, never, options as never), {
      code: "invalid-input",
    });
  }
});

test("a governed function joins the enclosing run, and runs in no other place", async () => {
  const wire = governed(function wire({ amount }: { amount: number }) {
    return `${amount} in ${currentRun().lineage}`;
  });
  await assert.rejects(wire(SMALL), { code: "no-run" });
  const runs = [newRun(), newRun()];
  const results = await Promise.all(runs.map((run) => run.enter(() => wire(SMALL))));
  assert.deepEqual(
    results,
    runs.map((run) => `900 in ${run.lineage}`),
  );
  await newRun().enter(async (run) => {
    await assert.rejects(wire(BIG), Refused);
    await assert.rejects(Reflect.apply(wire, null, [SMALL, "more"]), { code: "invalid-input" });
    await assert.rejects(wire(900 as never), { code: "invalid-input" });
    assert.deepEqual(await story(run), ["refusal"]);
  });
});

test("a stream's outcome has its items, however it ends", async () => {
  const run = newRun();
  const count = governed(async function* count({ to }: { to: number }) {
    for (let at = 0; at < to; at++) yield `${at} ${currentRun() === run}`;
  });
  assert.deepEqual(await all(run.enter(() => count({ to: 2 }))), ["0 true", "1 true"]);
  assert.deepEqual((await lastOutcome(run)).fields, { result: ["0 true", "1 true"] });
  for await (const _ of run.enter(() => count({ to: 9 }))) break;
  assert.equal((await lastOutcome(run)).fields.error_type, "StreamClosed");

  async function* broken(_: Step<object>) {
    yield [1];
    throw new Error("cut off");
  }
  for (const work of [broken, never]) {
    const items = run.stream("tool", "broken", {}, work, { key: "broken" });
    assert.deepEqual((await items.next()).value, [1]);
    await assert.rejects(items.next(), { message: "cut off" });
  }
  await assert.rejects(run.step("tool", "broken", {}, broken), { code: "invalid-input" });
});

test("a query goes through every page", async () => {
  const run = newRun();
  await Promise.all(Array.from({ length: 52 }, (_, at) => run.step("tool", "n", { at }, () => at)));
  const nodes = await nodesOf(run);
  assert.equal(new Set(nodes.map((node) => node.ref)).size, 104);
  const outcome = await lastOutcome(run);
  const steps = await all(bank.query({ ancestorsOf: outcome, kind: "tool", since: new Date(0) }));
  assert.ok(steps.some((step) => step.ref === outcome.parents[0]));
});

test("a delegation comes back with proven fields, or is declined", async () => {
  const run = newRun();
  const order = () =>
    run.delegate("screen", {
      to: "vendor.example",
      scope: ["lookup-*"],
      fields: { payee: "Acme" },
      expires: "1h",
    });
  const job = await vendor.accept(await order(), { actor: "screener" });
  const hits = await job.step("tool", "lookup-payee", job.request.fields, () => 0);
  const result = await run.receive(await job.reply({ hits }));
  assert.deepEqual([job.request.fields, result.fields], [{ payee: "Acme" }, { hits: 0 }]);
  assert.ok(result.envelope.labels.includes("bank.example:from:vendor.example"));

  const second = await order();
  const beyond = await vendor.accept(second, { actor: "screener" });
  await assert.rejects(run.receive(second), { code: "not-found" });
  await assert.rejects(
    beyond.perform(() => beyond.step("tool", "pay", {}, never)),
    Refused,
  );
  await assert.rejects(
    run.receive(second),
    (error) => error instanceof Declined && error.status === "refused",
  );
});
