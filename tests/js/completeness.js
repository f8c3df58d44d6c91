// Which runs are whole: docs/formats/bundle.md, "Completeness" and "Recoveries".
const { LIMIT, groupBy, need } = require("./bytes");
const { isUnder } = require("./names");
const { rootOf } = require("./tree");

const byAge = (a, b) => a.generation - b.generation || Number(a.head.size - b.head.size);

/** For each log that lost entries, the index at which it carried on. */
function resumptions(sections, logs) {
  const resumedAt = new Map();
  for (const [origin, anchors] of groupBy(sections.filter(({ isAnchor }) => isAnchor), ({ head }) => head.origin)) {
    const lost = Math.min(...anchors.map((anchor) => anchor.lost));
    const carriesOn = ({ core }) => {
      const generation = Number(/^generation ([1-9]\d*)$/.exec(core.name)?.[1]);
      return core.kind === "recovery" && lost < generation && generation <= anchors[0].generation;
    };
    if (lost) resumedAt.set(origin, logs.get(origin).find(carriesOn)?.index ?? LIMIT);
  }
  return resumedAt;
}

class Completeness {
  listed = new Set();
  /** The nodes of each whole run. */
  whole = new Map();
  lacking = new Set();
  /** The census proofs, oldest first. */
  proofs = [];

  constructor(sections, logs, nodes) {
    this.nodes = nodes;
    this.resumedAt = resumptions(sections, logs);
    this.known = new Map([...logs].map(([origin, log]) => [origin, groupBy(log, ({ core }) => core.lineage)]));
    for (const section of sections.toSorted(byAge)) {
      const superseded = sections.some(({ partition, generation }) => partition === section.partition && generation > section.generation);
      for (const proof of section.proofs) this.compare(section, proof, section.witnessed && !superseded);
    }
  }

  compare(section, { lineage, runs }, speaks) {
    const size = section.head.size - 1n;
    const known = this.known.get(section.head.origin);
    const listing = new Map(runs.map((run) => [run.lineage, run]));
    const total = runs.reduce((sum, { count }) => sum + count, 0n);
    need(lineage !== section.partition || total === size, "false-census", `the census counts ${total} of ${size} entries`);
    const short = [];
    for (const name of new Set([...listing.keys(), ...[...known.keys()].filter((one) => isUnder(one, lineage))])) {
      const check = (condition) => need(condition, "false-census", `the census is false about ${name}`);
      const { count, root } = listing.get(name) ?? { count: 0n };
      const run = known.get(name) ?? [];
      check(run.every(({ index, core }) => (index < size) === (core.seq < count)));
      const counted = run.filter(({ index }) => index < size);
      check(count === 0n || counted.length < count || rootOf(counted.map(({ id }) => id)).equals(root));
      const isShort = counted.filter(({ ref }) => this.nodes.has(ref)).length < count;
      if (isShort) short.push(name);
      if (!speaks) continue;
      this.whole.delete(name);
      this.lacking.delete(name);
      if (count) this.listed.add(name);
      if (isShort || run.some(({ index, core }) => index >= size && !core.census)) this.lacking.add(name);
      else if (count) this.whole.set(name, counted.map(({ ref }) => this.nodes.get(ref)));
    }
    this.proofs.push({ section, lineage, size, short, speaks });
  }

  /** The newest section of `partition` whose census proof counts, and covers `lineage`. */
  censusOf(partition, lineage) {
    return this.proofs.findLast((proof) => proof.speaks && proof.section.partition === partition && isUnder(lineage, proof.lineage))?.section;
  }

  /** The index below which no node of that log, at or under `lineage`, is left out. */
  shownBelow(origin, lineage, witnessed) {
    const settles = (proof) => (proof.section.witnessed || !witnessed) &&
      proof.section.head.origin === origin && isUnder(lineage, proof.lineage) && !proof.short.some((name) => isUnder(name, lineage));
    return this.proofs.findLast(settles)?.size ?? 0n;
  }

  beganBeforeGap(origin, lineage) {
    return this.resumedAt.has(origin) && this.known.get(origin).get(lineage)[0].index < this.resumedAt.get(origin);
  }
}

module.exports = { Completeness };
