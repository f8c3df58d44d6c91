// Each node against the earlier ones of its log: docs/formats/bundle.md, "Against the log".
const { Answers } = require("./answers");
const { isOpen } = require("./body");
const { hex, need } = require("./bytes");
const { ABOUT_A_PARENT, OWN_EVENTS } = require("./header");
const { refOf } = require("./names");
const { Lack, checkOutline, checkSince, checkSource } = require("./policy");
const { replay, wasCutShort } = require("./replay");
const { Totals } = require("./totals");

const GAP_FOR = {
  input: "decision", citation: "citation", "policy text": "rule-text", "predicate text": "rule-text",
  "plan text": "rule-text", engine: "engine", nothing: "gate-lacked-input",
};

class Past {
  policyNode = null;
  revoked = new Set();
  state = new Map();
  closed = new Set();
  bound = new Set();
  holders = new Map();
  delegations = new Map();

  constructor(origin, log, { nodes, runs, sections, standing, findings }) {
    Object.assign(this, { origin, nodes, runs, standing, findings });
    this.indexOf = new Map(log.map(({ id, index }) => [hex(id), index]));
    this.resumed = runs.resumedAt.get(origin);
    this.answers = new Answers(nodes);
    this.totals = new Totals(this, sections);
  }

  gap(node, code) {
    const { origin, ref } = node;
    if (this.standing.copies.has(ref)) this.findings.gap(this.standing.needsItsOwner(node) ? "second-hand" : "other-partition", ref);
    else if (origin === this.origin) this.findings.gap(code, ref);
  }

  /** Whether every node before this one, at or under the lineage, is shown. */
  showsAll(node, lineage, witnessed = true) {
    return node.places.get(this.origin) < this.runs.shownBelow(this.origin, lineage, witnessed);
  }

  showsPolicies(node) {
    return this.showsAll(node, `${node.core.partition}/_policy`, node.witnessed);
  }

  check(node) {
    const { core, ref } = node;
    this.checkParentsExist(node);
    if (node.judged.decision) {
      this.noteLacks(node, replay(node, this.nodes));
      this.checkDecision(node);
    } else if (core.observed) {
      need(core.outcome || !(this.closed.has(core.lineage) || this.bound.has(core.lineage)), "observed", `${ref} is in a closed or bound run`);
      this.findings.gap("observed", ref);
    }
    if (this.resumed !== undefined && !OWN_EVENTS.includes(core.kind) && !this.standing.background.has(ref)) {
      this.gap(node, this.runs.beganBeforeGap(this.origin, core.lineage) ? "generation-gap" : "recovered");
    }
    this.answers.check(node);
    this.totals.check(node);
    this.add(node);
  }

  add(node) {
    const { core, id } = node;
    if (core.kind === "revocation") this.revoked.add(hex(core.parents[0].id));
    if (core.mutation) this.state.set(core.mutation.field, hex(id));
    if (core.kind === "binding") this.bound.add(core.lineage);
    if (core.close || core.reply) this.closed.add(core.lineage);
    if (core.kind !== "policy") return;
    checkOutline(node);
    if (this.showsPolicies(node)) checkSince(node, this.policyNode);
    this.policyNode = node;
    try {
      checkSource(node);
    } catch (error) {
      if (!(error instanceof Lack)) throw error;
      this.findings.notEvaluated(node.ref);
    }
  }

  noteLacks(node, lacks) {
    for (const needs of lacks) {
      if (needs === "evaluation") this.findings.notEvaluated(node.ref);
      else this.gap(node, this.wasErased(node, needs) || this.isOnlyBackground(node, needs) ? "decision" : GAP_FOR[needs]);
    }
  }

  wasErased(node, needs) {
    const isGone = (one) => Boolean(one?.fields) && [...one.fields].every(([name, field]) => ["fednode:framework", "fednode:signed-in"].includes(name) || (!isOpen(field) && one.erased.has(name)));
    const isGoneBinding = ({ role, id }) => role === "binding" && isGone(this.nodes.get(refOf(node.core.partition, id)));
    return isGone(node) && (needs === "predicate text" || (needs === "plan text" && node.judged.decision.cites.some(isGoneBinding)));
  }

  isOnlyBackground({ fields, ref }, needs) {
    const excused = [...(fields?.values() ?? [])].some(isOpen) ? ["plan text"] : ["plan text", "predicate text", "citation"];
    if (!fields) excused.push("policy text");
    return this.standing.background.has(ref) && excused.includes(needs);
  }

  checkParentsExist(node) {
    const { kind, lineage, parents, partition } = node.core;
    for (const [i, ref] of node.parents.entries()) {
      if (parents[i].partition || this.nodes.has(ref)) continue;
      const within = i === 0 && ABOUT_A_PARENT.includes(kind) ? lineage : partition;
      need(!this.showsAll(node, within), "no-such-node", `the parent ${ref} does not exist`);
      if (this.runs.whole.has(lineage)) this.gap(node, "missing-parent");
    }
  }

  checkDecision(node) {
    const { core, judged, ref } = node;
    const cites = (role, name = "") => judged.decision.cites.some((cite) => cite.role === role && cite.name === name);
    this.checkPolicy(node, cites("revocation"));
    for (const { role, id } of judged.decision.cites) {
      const within = role === "state" ? core.partition : role === "revocation" ? `${core.partition}/_policy` : judged.lineage;
      need(this.indexOf.has(hex(id)) || !this.showsAll(node, within), "no-such-node", `${ref} cites a node that does not exist`);
    }
    this.checkState(node);
    if (core.refusal) return;
    need(!this.bound.has(core.lineage) || cites("binding"), "unbound", `${ref} ignores its run's binding`);
    need(!this.closed.has(core.lineage), "closed", `${ref} was admitted after its run ended`);
    if (core.kind !== "approval") {
      if (core.under && !this.holders.has(core.lineage)) this.holders.set(core.lineage, core.actor);
      need(!core.under || this.holders.get(core.lineage) === core.actor, "holder", "two actors worked under one delegation");
      const isApproved = node.parents.some((parent) => this.nodes.get(parent)?.core.kind === "approval");
      if (isApproved && !this.runs.whole.has(core.lineage)) this.gap(node, "approval-currency");
    }
    if (core.delegation) this.checkSiblings(node);
    if (!this.runs.whole.has(core.lineage)) this.gap(node, "run-currency");
  }

  isStale(cited, newest, showsAll) {
    return cited !== newest && (showsAll || !cited || this.indexOf.has(cited));
  }

  checkPolicy(node, citesRevocation) {
    const cited = hex(node.judged.decision.policy);
    const showsAll = this.showsPolicies(node);
    need(!this.isStale(cited, this.policyNode ? hex(this.policyNode.id) : "", showsAll), "stale-policy", `${node.ref} ignores the policy in force`);
    need(!this.revoked.has(cited) || citesRevocation || wasCutShort(node), "stale-policy", `${node.ref} ignores a revocation`);
    const [set, decided] = [this.indexOf.get(cited) ?? -1n, node.places.get(this.origin)];
    if (!showsAll) this.gap(node, "policy-currency");
    else if (set < this.resumed && this.resumed < decided) this.gap(node, "policy-before-recovery");
  }

  checkState(node) {
    const { decision, mutation } = node.judged;
    const read = new Map();
    if (mutation && !node.core.refusal) read.set(mutation.field, hex(mutation.prior));
    else if (mutation && !wasCutShort(node) && node.parents.every((ref) => this.nodes.has(ref))) read.set(mutation.field, "");
    for (const { role, name, id } of decision.cites) if (role === "state") read.set(name, hex(id));
    const showsAll = this.showsAll(node, node.core.partition);
    for (const [name, cited] of read) {
      need(!this.isStale(cited, this.state.get(name) ?? "", showsAll), "stale-state", `${node.ref} ignores the value of ${name}`);
    }
    if (read.size && (!showsAll || this.resumed !== undefined)) this.gap(node, "state-currency");
  }

  checkSiblings(node) {
    const { decision, lineage, parents, partition } = node.core;
    const steps = node.parents.map((ref, i) => {
      const parent = parents[i].partition ? undefined : this.nodes.get(ref);
      if (parent && parent.core.lineage !== lineage && !this.showsAll(node, partition)) this.gap(node, "fan-out");
      return parent?.core.outcome ? parent.parents[0] : ref;
    });
    for (const step of new Set(steps)) {
      const before = this.delegations.get(step) ?? 0;
      need(before <= decision.siblings, "siblings", `${node.ref} undercounts the delegations before it`);
      this.delegations.set(step, before + 1);
    }
  }
}

/** `known` has the bundle's `nodes`, `runs`, `sections`, `standing` and `findings`. Gives the report's `totals`. */
function checkDecisions(logs, known) {
  return [...logs].flatMap(([origin, log]) => {
    const past = new Past(origin, log, known);
    log.filter(({ ref }) => known.nodes.has(ref)).forEach(({ ref }) => past.check(known.nodes.get(ref)));
    const { generation, partition } = known.sections.find(({ head }) => head.origin === origin);
    const isNewest = !known.sections.some((other) => other.partition === partition && other.generation > generation);
    return isNewest ? past.totals.report(partition) : [];
  });
}

module.exports = { checkDecisions };
