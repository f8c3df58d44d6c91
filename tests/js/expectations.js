// "What the auditor expects" in docs/formats/bundle.md.
const { workOf } = require("./builtins");
const { isUnder } = require("./names");
const { SECOND } = require("./time");

const under = (names, lineage) => [...names].filter((name) => isUnder(name, lineage));

class Expectations {
  constructor(manifest, nodes, runs, findings) {
    Object.assign(this, { manifest, nodes, runs, findings });
    this.unlisted = [...runs.lacking].filter((name) => !runs.listed.has(name));
  }

  /** The section, or undefined, of each partition that has to answer for the lineage. */
  censuses(lineage) {
    const owns = (partition) => this.manifest.owns(partition, lineage);
    const asked = [...this.manifest.listed.keys()].filter((prefix) => owns(prefix) || isUnder(prefix, lineage));
    return asked.map((partition) => this.runs.censusOf(partition, owns(partition) ? lineage : partition));
  }

  isRecovered(section) {
    return this.runs.resumedAt.has(section.head.origin);
  }

  isListed(lineage) {
    const censuses = this.censuses(lineage);
    return censuses.length > 0 && censuses.every((one) => one && !this.isRecovered(one)) && !under(this.unlisted, lineage).length;
  }

  isAbsent(lineage) {
    return this.isListed(lineage) && !under(this.runs.listed, lineage).length;
  }

  requireCensuses(lineage, isOneRun = false) {
    const censuses = this.censuses(lineage);
    if (!censuses.length || !censuses.every(Boolean)) this.findings.insufficient("no-census", null, `no census covers ${lineage}`);
    if (!isOneRun && censuses.some((one) => one && this.isRecovered(one))) this.findings.gap("generation-gap", null);
    return censuses.length > 0 && censuses.every(Boolean);
  }

  requireList(lineage) {
    this.requireCensuses(lineage);
    for (const run of under(this.unlisted, lineage)) this.findings.insufficient("incomplete-list", null, `${run} is newer than its census`);
  }

  requireAbsent(lineage) {
    this.requireCensuses(lineage);
    const found = [...this.runs.listed, ...this.unlisted].find((run) => isUnder(run.toLowerCase(), lineage.toLowerCase()));
    if (found) this.findings.insufficient("not-absent", null, `${lineage} holds the run ${found}`);
  }

  /** Gives the whole runs at or under the lineage, and whether any other is not whole. */
  survey(lineage) {
    const lacking = under(this.runs.lacking, lineage);
    for (const run of lacking) this.findings.insufficient("incomplete-run", null, `${run} is not whole`);
    return [under(this.runs.whole.keys(), lineage), lacking.length > 0];
  }

  requireLineage(lineage) {
    const [whole, isLacking] = this.survey(lineage);
    const isProven = this.requireCensuses(lineage, whole.length === 1 && whole[0] === lineage);
    if (isProven && !whole.length && !isLacking) {
      this.findings.insufficient(this.isAbsent(lineage) ? "no-such-run" : "incomplete-run", null, `nothing is under ${lineage}`);
    }
    const followed = new Set(whole);
    for (const run of followed) {
      for (const order of this.runs.whole.get(run).filter(({ core }) => core.delegation)) {
        const work = workOf(order.core.delegation.to, order.id);
        const [done, isShort] = this.survey(work);
        done.forEach((name) => followed.add(name));
        if (!done.includes(work) && !isShort && !this.neverStarted(order, work)) this.findings.gap("delegation-not-followed", order.ref);
      }
    }
    return whole.flatMap((run) => this.runs.whole.get(run).map(({ ref }) => ref));
  }

  neverStarted({ core }, work) {
    const section = this.runs.censusOf(core.delegation.to, work);
    if (!section || !this.isAbsent(work)) return false;
    return [section.leaves.at(-1).core.time / SECOND, section.own.asOf ?? 0n].some((time) => time >= core.time / SECOND);
  }

  /** Gives the ref and its ancestors. */
  requireAncestry(target) {
    if (!this.nodes.has(target)) {
      this.findings.insufficient("missing-node", target, `${target} is not shown`);
      return [];
    }
    const ended = new Set([...this.nodes.values()].filter(({ core }) => core.outcome).map(({ parents }) => parents[0]));
    const ancestry = new Set([target]);
    for (const ref of ancestry) {
      const { core, parents = [] } = this.nodes.get(ref) ?? {};
      if (!core) this.findings.gap("missing-node", ref);
      else if (["prompt", "tool", "delegation"].includes(core.kind) && !ended.has(ref) && !this.runs.whole.has(core.lineage)) {
        this.findings.gap("outcome", ref);
      }
      parents.forEach((parent) => ancestry.add(parent));
    }
    return [...ancestry];
  }
}

module.exports = { Expectations };
