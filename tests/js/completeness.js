// The checks under "Completeness" and "Generations" in docs/formats/bundle.md.
const { groupBy, hex, need } = require("./bytes");
const { logsOf } = require("./graph");
const { isUnder, ownerAmong } = require("./names");
const { rootOf } = require("./tree");

/** Compare a census proof with its log's shown nodes. Gives the runs that it shows to be whole. */
function wholeRuns({ lineage, runs, size }, log) {
  const check = (condition, name) => need(condition, "false-census", `the census is false about ${name}`);
  const covered = log.filter(({ node }) => isUnder(node.core.lineage, lineage));
  const whole = new Set();
  for (const [name, shown] of groupBy(covered, ({ node }) => node.core.lineage)) {
    const { count, root } = runs.find((run) => run.lineage === name) ?? { count: 0n };
    check(shown.every(({ index, node }) => index < size === node.core.seq < count), name);
    const counted = shown.filter(({ index }) => index < size).map(({ node }) => node.id);
    if (count === 0n || BigInt(counted.length) < count) continue;
    check(rootOf(counted).equals(root), name);
    if (shown.every(({ index, node }) => index < size || node.core.census)) whole.add(name);
  }
  return whole;
}

class Completeness {
  constructor(sections, nodes, manifest) {
    const logs = logsOf(nodes);
    this.nodes = nodes;
    this.prefixes = [...manifest.listed.keys()];
    this.runs = groupBy(nodes.values(), ({ core }) => core.lineage);
    const all = sections.flatMap((section) => section.proofs.map((proof) => {
      const dated = { ...section, ...proof, size: section.head.size - 1n };
      return { ...dated, whole: wholeRuns(dated, logs.get(section.head.origin) ?? []) };
    }));
    const superseded = (proof) =>
      sections.some(({ partition, generation }) => partition === proof.partition && generation > proof.generation);
    this.witnessed = all.filter((proof) => proof.witnessed && !superseded(proof)).sort((a, b) => Number(b.size - a.size));
  }

  /** The newest proof that counts, from `partition`, of `lineage` or of one above it. */
  newest(partition, lineage) {
    return this.witnessed.find((proof) => !proof.gap && proof.partition === partition && isUnder(lineage, proof.lineage));
  }

  isWhole(run) {
    return this.prefixes.some((partition) => this.newest(partition, run)?.whole.has(run));
  }

  whole() {
    return [...this.runs.keys()].filter((run) => this.isWhole(run)).sort();
  }

  /** What the censuses list at or under `lineage`, and the partitions whose census is lacking. */
  survey(lineage) {
    const owner = ownerAmong(this.prefixes, lineage);
    const asked = this.prefixes.filter((prefix) => prefix === owner || isUnder(prefix, lineage));
    const scope = (partition) => (partition === owner ? lineage : partition);
    const lacking = asked.filter((partition) => !this.newest(partition, scope(partition)));
    const listed = this.witnessed.filter((proof) => !proof.gap).flatMap(({ runs }) => runs.map((run) => run.lineage));
    const under = (names) => [...new Set(names)].filter((name) => isUnder(name, lineage));
    return { covered: asked.length > 0 && lacking.length === 0, lacking, listed: under(listed), shown: under(this.runs.keys()) };
  }

  reportLacking(lineage, lacking, find) {
    const gap = this.witnessed.some((proof) => proof.gap && lacking.includes(proof.partition));
    find(gap ? "generation-gap" : "no-census", `no census covers ${lineage}`);
  }

  expectLineage(expected, find) {
    const lineages = new Set([expected]);
    for (const lineage of lineages) {
      const { covered, lacking, listed, shown } = this.survey(lineage);
      const runs = new Set([...listed, ...shown]);
      if (lineage === expected && !covered) this.reportLacking(lineage, lacking, find);
      if (lineage === expected && covered && runs.size === 0) find("no-such-run", `nothing is under ${lineage}`);
      if (!covered) continue;
      for (const run of runs) {
        if (!this.isWhole(run)) find("incomplete-run", `${run} is not whole`);
        for (const { core, id } of this.runs.get(run) ?? []) {
          if (core.delegation) lineages.add(`${core.delegation.to}/delegated/${hex(id)}`);
        }
      }
    }
  }

  expectList(lineage, find) {
    const { covered, lacking, listed, shown } = this.survey(lineage);
    if (!covered) this.reportLacking(lineage, lacking, find);
    else if (shown.some((run) => !listed.includes(run))) find("incomplete-list", `a run under ${lineage} is not listed`);
  }

  expectRef(expected, find) {
    const ancestry = new Set([expected]);
    for (const ref of ancestry) {
      if (!this.nodes.has(ref)) find("missing-node", `${ref} is not shown`);
      this.nodes.get(ref)?.parents.forEach((parent) => ancestry.add(parent));
    }
  }
}

module.exports = { Completeness };
