// A refusal's approvals, denial and retries, in the order of the log: docs/formats/bundle.md, "Against the log".
const { retriesOf } = require("./builtins");
const { hex, need } = require("./bytes");
const { refOf } = require("./names");

class Answers {
  /** Each is a set of refusals' refs. */
  approved = new Set();
  denied = new Set();
  retried = new Set();

  constructor(nodes) {
    this.nodes = nodes;
  }

  checkAnswer({ core, parents: [refusal], ref }) {
    need(!this.denied.has(refusal), "denied", `${ref} answers a refusal that was denied`);
    need(!this.retried.has(refusal), "recorded-twice", `${ref} answers a refusal that was retried`);
    if (core.kind === "approval" && this.approved.has(refusal)) {
      const { policy } = core.decision;
      const cited = policy.length ? this.nodes.get(refOf(core.partition, policy)) : null;
      need(cited === undefined || cited?.core.policy, "recorded-twice", `a second approval of ${refusal}`);
    }
    (core.kind === "approval" ? this.approved : this.denied).add(refusal);
  }

  checkRetry({ core, parents, ref }) {
    const cites = (role, { id }) => core.decision.cites.some((cite) => cite.role === role && cite.name === hex(id));
    const shown = parents.map((parent) => this.nodes.get(parent)).filter(Boolean);
    for (const { approvals, refusal } of retriesOf(core, shown, (one) => this.nodes.get(one))) {
      const claimsNothing = cites("denied", refusal) || approvals.some((approval) => cites("spent", approval));
      need(claimsNothing || !this.retried.has(refusal.ref), "approval-spent", `${refusal.ref} has two admitted retries`);
      need(claimsNothing || !this.denied.has(refusal.ref), "denied", `${ref} ignores a denial`);
      this.retried.add(refusal.ref);
    }
  }

  check(node) {
    if (["approval", "denial"].includes(node.core.kind)) this.checkAnswer(node);
    else if (node.core.decision) this.checkRetry(node);
  }
}

module.exports = { Answers };
