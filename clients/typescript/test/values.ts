import assert from "node:assert/strict";
import { test } from "node:test";
import { runInNewContext } from "node:vm";
import { Decimal, governed, Refused } from "fednode";
import { lastOutcome, never, newRun, nodesOf, refusalIn, story, treasurer } from "./support.js";

const circle: Record<string, unknown> = {};
circle.self = circle;
const nested = (levels: number): unknown => (levels ? [nested(levels - 1)] : 0);
const INEXACT: Record<string, unknown> = {
  "undefined in an array": [undefined],
  "a hole": Array(2),
  "a named key of an array": Object.assign([1], { more: 2 }),
  NaN: Number.NaN,
  Infinity: -Infinity,
  Map: new Map([[1, 2]]),
  Set: new Set([1]),
  Date: new Date(0),
  Error: new Error("inner"),
  "a function": never,
  "a symbol": Symbol("x"),
  "a symbol key": { [Symbol("x")]: 1 },
  "a hidden key": Object.defineProperty({}, "x", { value: 1 }),
  "an inherited key": Object.create({ amount: 1 }),
  "an instance": new (class Money {
    amount = 1;
  })(),
  toJSON: { toJSON: () => 1 },
  "a toJSON that throws": { toJSON: never },
  "a getter": Object.defineProperty({}, "x", { get: never, enumerable: true }),
  "a proxy": new Proxy({}, {}),
  "a proxy of an array": new Proxy([], {}),
  "a boxed number": Object(1),
  "inner bytes": [new Uint8Array(1)],
  "a circle": circle,
  "a deep value": nested(500),
};

test("an argument that JSON would change is refused, and nothing is stored", async () => {
  const run = newRun();
  for (const [what, value] of Object.entries(INEXACT)) {
    await assert.rejects(
      run.step("tool", "take", { value }, never),
      { code: "unencodable-field" },
      what,
    );
  }
  assert.deepEqual(await story(run), []);
});

test("any result is handed on as it is, and has an outcome", async () => {
  const run = newRun();
  const results = { ...INEXACT, "too many parts": Array(2 ** 32 - 1), large: "x".repeat(2 ** 26) };
  for (const [what, value] of Object.entries(results)) {
    let outcome = () => "";
    const result = await run.step("tool", "give", {}, (step) => {
      outcome = () => step.outcome ?? "";
      return value;
    });
    assert.ok(Object.is(result, value), what);
    const { record, fields } = await treasurer.get(outcome());
    assert.deepEqual([record.status, fields.inexact], ["ok", ["result"]], what);
  }
  await run.step("tool", "give", {}, (step) => step.output({ "": "\ud800", "fednode:types": 1 }));
  assert.equal((await story(run)).at(-1), "ok");
});

test("anything that is thrown is recorded, and thrown again", async () => {
  const run = newRun();
  const mute = Object.defineProperty(new Error(), "message", { get: never });
  const thrown = [
    "no",
    undefined,
    null,
    7n,
    Symbol("x"),
    circle,
    Object.create(null),
    mute,
    new Error("\ud800"),
  ];
  for (const value of thrown) {
    const caught = await run
      .step("tool", "throw", {}, () => Promise.reject(value))
      .then(never, (error) => [error]);
    assert.ok(Object.is(caught[0], value));
  }
  const outcomes = await nodesOf(run, "outcome");
  assert.deepEqual(
    outcomes.map((one) => one.record.status),
    thrown.map(() => "failed"),
  );
  assert.deepEqual(outcomes[0]?.fields, { error: "no", error_type: "string" });
});

test("exact values are the same in the function, on record and on a second run", async () => {
  const run = newRun();
  const fields = {
    integers: [2n ** 53n + 1n, -(10n ** 40n), 2 ** 53 - 1],
    floats: [0.1, -0, 1e-7, 2 ** 60, 1e300, 5e-324],
    decimal: new Decimal("0.12345678901234567890123456789"),
    texts: ['"12345678901234567890"', "\\", '\\" 1e999', "é😀\u2028\0"],
    odd: JSON.parse('{"__proto__": {"amount": 1}, "toJSON": 1, "constructor": null}'),
  };
  const bytes = Buffer.from([0, 255]);
  const given = { ...fields, bytes, absent: undefined };
  await run.step(
    "tool",
    "keep",
    given,
    (step) => {
      assert.deepEqual(step.fields, { ...fields, bytes });
      return fields;
    },
    { key: "keep" },
  );
  assert.deepEqual((await nodesOf(run, "tool"))[0]?.fields, { ...fields, bytes });
  assert.deepEqual(await run.step("tool", "keep", given, never, { key: "keep" }), fields);
  await run.step("tool", "wire", runInNewContext("({ amount: 1, to: [{}] })"), () => {});
  for (const amount of [2n ** 64n + 1n, new Decimal("1000.0000000000000000000001")]) {
    await assert.rejects(run.step("tool", "wire", { amount }, never), Refused);
  }
  assert.throws(() => new Decimal('1,"amount":2'), { code: "invalid-input" });
});

test("a governed function runs on what was approved, whatever its caller changed", async () => {
  const [run, order] = [newRun(), { amount: 5000, to: ["Acme"] }];
  const wire = governed((given: typeof order) => given, { name: "wire", wait: 600 });
  const sent = run.enter(() => wire(order));
  order.to[0] = "Mallory";
  await treasurer.approve(await refusalIn(run));
  assert.deepEqual(await sent, { amount: 5000, to: ["Acme"] });
});

test("a step whose fields change while it is judged does not run, and keeps its key", async () => {
  const [run, order] = [newRun(), { amount: 900 }];
  const sent = run.step("tool", "wire", order, never, { key: "wire" });
  order.amount = 5000;
  await assert.rejects(sent, /changed while it was judged/);
  assert.equal((await lastOutcome(run)).record.status, "interrupted");
  for (const work of [() => "sent", never]) {
    assert.equal(await run.step("tool", "wire", { amount: 900 }, work, { key: "wire" }), "sent");
  }

  const waits = assert.rejects(run.step("tool", "wire", order, never, { wait: 600 }), /changed/);
  const refusal = await refusalIn(run);
  order.amount = 9000;
  await treasurer.approve(refusal);
  await waits;
});
