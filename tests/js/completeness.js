// The checks under "Completeness" and "Generations" in docs/formats/bundle.md.
const { groupBy, hex, need } = require("./bytes");
const { logsOf } = require("./graph");
const { isUnder } = require("./names");
const { rootOf } = require("./tree");

/** Compare a census proof with its log's known entries. Gives the runs that it shows to be whole. */
function wholeRuns({ lineage, runs, size }, log, nodes) {
  const check = (condition, name) => need(condition, "false-census", `the census is false about ${name}`);
  const covered = log.filter(({ core }) => isUnder(core.lineage, lineage));
  const whole = new Set();
  for (const [name, known] of groupBy(covered, ({ core }) => core.lineage)) {
    const { count, root } = runs.find((run) => run.lineage === name) ?? { count: 0n };
    check(known.every(({ index, core }) => (index < size) === (core.seq < count)), name);
    const counted = known.filter(({ index }) => index < size).map(({ id }) => id);
    if (count === 0n || BigInt(counted.length) < count) continue;
    check(rootOf(counted).equals(root), name);
    if (known.every(({ index, core, ref }) => (index < size ? nodes.has(ref) : core.census))) whole.add(name);
  }
  return whole;
}

class Completeness {
  constructor(sections, nodes, manifest) {
    const logs = logsOf(sections);
    this.nodes = nodes;
    this.manifest = manifest;
    this.acrossGap = new Set(sections.filter(({ gap, isAnchor }) => gap && isAnchor).map(({ partition }) => partition));
    this.prefixes = [...manifest.listed.keys()];
    this.runs = groupBy(nodes.values(), ({ core }) => core.lineage);
    const all = sections.flatMap((section) => section.proofs.map((proof) => {
      const dated = { ...section, ...proof, size: section.head.size - 1n };
      return { ...dated, whole: wholeRuns(dated, logs.get(section.head.origin), nodes) };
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
    const owns = (partition) => this.manifest.owns(partition, lineage);
    const asked = this.prefixes.filter((prefix) => owns(prefix) || isUnder(prefix, lineage));
    const scope = (partition) => (owns(partition) ? lineage : partition);
    const lacking = asked.filter((partition) => !this.newest(partition, scope(partition)));
    const listed = this.witnessed.filter((proof) => !proof.gap).flatMap(({ runs }) => runs.map((run) => run.lineage));
    const under = (names) => [...new Set(names)].filter((name) => isUnder(name, lineage));
    return { covered: asked.length > 0 && lacking.length === 0, lacking, listed: under(listed), shown: under(this.runs.keys()) };
  }

  reportLacking(lineage, lacking, find) {
    const gap = lacking.some((partition) => this.acrossGap.has(partition));
    find(gap ? "generation-gap" : "no-census", `no census covers ${lineage}`);
  }

  expectLineage(expected, find) {
    const lineages = new Set([expected]);
    for (const lineage of lineages) {
      const { covered, lacking, listed, shown } = this.survey(lineage);
      const runs = new Set([...listed, ...shown]);
      if (lineage === expected && !covered) this.reportLacking(lineage, lacking, find);
      if (lineage === expected && covered && runs.size === 0) find("no-such-run", `nothing is under ${lineage}`);
      for (const run of runs) {
        if (!this.prefixes.some((partition) => this.manifest.owns(partition, run) && this.newest(partition, run))) continue;
        if (!this.isWhole(run)) find("incomplete-run", `${run} is not whole`);
        for (const { core, id } of this.runs.get(run) ?? []) {
          if (core.delegation) lineages.add(`${core.delegation.to}/delegated/${hex(id)}`);
        }
      }
    }
  }

  /** A bundle with no node must list a run, or prove that some lineage has none. */
  expectAnAnswer(lineages, find) {
    const surveys = lineages.map((lineage) => this.survey(lineage));
    if (surveys.some(({ covered, listed }) => covered || listed.length)) return;
    surveys.forEach(({ lacking }, i) => this.reportLacking(lineages[i], lacking, find));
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
