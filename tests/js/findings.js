// "Verdicts" and "Gaps" in docs/formats/bundle.md.
const { need } = require("./bytes");

const OWED = [
  "policy-currency", "policy-before-recovery", "rule-text", "engine", "engine-version", "citation",
  "missing-parent", "missing-node", "second-hand", "delegation-not-followed", "generation-gap",
];
const CHOSEN = [
  "decision", "gate-lacked-input", "selection", "cut-edge", "outcome", "run-currency", "approval-currency",
  "state-currency", "fan-out", "other-partition", "recovered", "observed", "unwitnessed", "unwitnessed-parent",
  "replaced-signers", "not-extended", "governance", "partial-history", "total",
];
const UNTRUSTED = ["manifest", "untrusted-head"];

class Findings {
  failures = [];
  gaps = [];
  /** The nodes that this verifier could not judge in full, whatever the bundle holds. */
  unevaluated = new Set();

  constructor(allow, strict) {
    need(allow.every((code) => OWED.includes(code) || CHOSEN.includes(code)), "allow", "allow takes the code of a gap");
    this.refuses = (code) => !allow.includes(code) && (strict || OWED.includes(code));
  }

  refused({ code, message }) {
    this.failures.push({ code, verdict: UNTRUSTED.includes(code) ? "untrusted" : "invalid", message });
  }

  insufficient(code, ref, message) {
    this.failures.push({ code, verdict: "insufficient", ref, message });
  }

  gap(code, ref) {
    this.gaps.push({ code, ref });
  }

  notEvaluated(ref) {
    this.unevaluated.add(ref);
    this.gap("engine", ref);
  }

  get verdict() {
    const failed = ["invalid", "untrusted", "insufficient"].find((one) => this.failures.some(({ verdict }) => verdict === one));
    return failed ?? (this.gaps.some(({ code }) => this.refuses(code)) ? "insufficient" : "verified");
  }

  get isAuthentic() {
    return this.failures.every(({ verdict }) => verdict === "insufficient");
  }

  report() {
    const { verdict } = this;
    const gaps = this.isAuthentic ? [...new Map(this.gaps.map((gap) => [`${gap.code} ${gap.ref}`, gap])).values()] : [];
    return {
      verdict,
      findings: [...this.failures.filter((one) => one.verdict === verdict), ...gaps.filter(({ code }) => this.refuses(code))],
      not_checked: gaps.filter(({ code }) => !this.refuses(code)),
      unevaluated: this.isAuthentic ? [...this.unevaluated] : [],
    };
  }
}

module.exports = { Findings };
