// Tallies, their sums and a policy's totals: docs/formats/node.md, "Tallies" and "Outline".
const { fieldCommitment } = require("./body");
const { hex, isSortedSet, need } = require("./bytes");

const MICROSECONDS = { minute: 60000000n, hour: 3600000000n, day: 86400000000n };
const SUM = /^(0|[1-9][0-9]{0,149})(\.[0-9]{0,99}[1-9])?$/;
/** A sum is a BigInt that counts units of its last possible place. */
const PLACES = 100;
const ONE = 10n ** BigInt(PLACES);

function sumOf(text) {
  const [whole, fraction = ""] = text.split(".");
  return BigInt(whole + fraction.padEnd(PLACES, "0"));
}

const sumText = (sum) => `${sum / ONE}.${String(sum % ONE).padStart(PLACES, "0")}`.replace(/\.?0*$/, "");

function windowOf(window, time) {
  if (window !== "month") return window ? time - (time % MICROSECONDS[window]) : 0n;
  const date = new Date(Number(time / 1000n));
  return BigInt(Date.UTC(date.getUTCFullYear(), date.getUTCMonth())) * 1000n;
}

/** When the window after the one at `start` starts. */
const windowAfter = (window, start) => windowOf(window, start + (MICROSECONDS[window] ?? 31n * MICROSECONDS.day));

const isTotal = ({ name, per, window }) =>
  Boolean(name) && ["partition", "actor", "run"].includes(per) && ["", "minute", "hour", "day", "month"].includes(window);
const isSameTotal = (a, b) => a.name === b.name && a.per === b.per && a.window === b.window;
const holderOf = ({ per }, core) => core.total?.holder ?? { partition: "", actor: core.actor, run: core.lineage }[per];
const talliesOf = ({ judged }) => (judged.total ? [judged.total.tally] : (judged.decision?.tallies ?? []));

/** With no node, there are none. */
const totalsInForce = (policy) =>
  (policy?.core.policy?.totals ?? []).map((total) => ({ ...total, since: total.since.length ? total.since : policy.id }));

function checkSums(entry) {
  const check = (condition, message) => need(condition, "field", message);
  check(isSortedSet(entry.sums.map(({ name }) => name)), "the sums are no sorted set");
  for (const field of entry.sums) {
    const { commitment, encoding, name, salt, value } = field;
    check(salt.length === entry.core.body.length / 2 && !encoding && !commitment.length && SUM.test(value.toString("latin1")), "a sum is malformed");
    const tally = talliesOf(entry).find(({ total }) => total.name === name);
    check(tally && hex(tally.sum) === hex(fieldCommitment(entry.algorithm, field)), "a sum does not open its tally");
  }
}

module.exports = { ONE, checkSums, holderOf, isSameTotal, isTotal, sumOf, sumText, talliesOf, totalsInForce, windowAfter, windowOf };
