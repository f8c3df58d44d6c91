// Each tally against the earlier ones of its log: docs/formats/bundle.md, "Totals". An unknown number is null.
const { hex, need } = require("./bytes");
const { refOf } = require("./names");
const { Lack } = require("./policy");
const { Step } = require("./replay");
const { ONE, holderOf, isSameTotal, sumText, talliesOf, totalsInForce, windowAfter, windowOf } = require("./tallies");
const { SECOND, anchorsAround } = require("./time");

const GRACE = 300n * SECOND;
const later = (a, b) => (a > b ? a : b);

function entry(map, key, create) {
  const text = JSON.stringify(key);
  if (!map.has(text)) map.set(text, create());
  return map.get(text);
}

/** What a step adds to a total: `amount` is 0 if the total is not for it, and null with `lacks` if that is unknown. */
function share(step, name) {
  try {
    if (step.isExempt()) return { amount: 0n };
    const table = step.policy().totals.find((one) => one.name === name);
    if (table && ("when" in table || "add" in table)) throw new Lack("evaluation");
    if (!table || table.closed) throw new Lack("policy text");
    return { amount: ONE };
  } catch (error) {
    if (!(error instanceof Lack)) throw error;
    return { amount: null, lacks: error.needs };
  }
}

class Totals {
  totals = new Map();
  chains = new Map();
  /** By a total's name and an absent node, the chain that cited it. */
  absent = new Map();

  /** `past` is the Past of the same log. */
  constructor(past, sections) {
    Object.assign(this, { past, sections });
  }

  /** The starts of windows: the `latest` with a sum, the last `reached` by a node's own time, and the last `accepted`. */
  windows({ name, since }) {
    return entry(this.totals, [name, hex(since)], () => ({ latest: -1n, reached: -1n, accepted: -1n }));
  }

  due(total, { time }) {
    return later(windowOf(total.window, time), this.windows(total).latest);
  }

  chain(total, core, start) {
    const holder = holderOf(total, core);
    return entry(this.chains, [total.name, hex(total.since), holder, String(start)], () => ({
      total, holder, start, newest: "", replaced: new Set(), value: 0n, least: 0n, proven: true, evaluated: true, isShown: false,
    }));
  }

  showsPlace(node, { per }) {
    return this.past.showsAll(node, per === "run" ? node.core.lineage : node.core.partition);
  }

  /** `policy` is null if there is none, and undefined if it is not known. */
  checkTotal({ total }, policy) {
    const isInForce = (one) => isSameTotal(one, total) && one.since.equals(total.since);
    need(policy === undefined || totalsInForce(policy).some(isInForce), "tally", `${total.name} is not a total in force`);
  }

  checkWindow(node, { total, start }) {
    const due = this.due(total, node.core);
    need(start === due || (start > due && !this.past.showsAll(node, node.core.partition)), "window", `${node.ref} is in the wrong window`);
  }

  advance(chain, id) {
    chain.replaced.add(chain.newest);
    chain.newest = id;
  }

  leave(node, chain, sum, least) {
    const windows = this.windows(chain.total);
    this.advance(chain, hex(node.id));
    Object.assign(chain, { value: sum, least: sum ?? least, isShown: true });
    windows.latest = later(windows.latest, chain.start);
    if (chain.start === windowOf(chain.total.window, node.core.time)) windows.reached = chain.start;
  }

  checkSetting(node) {
    const { tally } = node.core.total;
    const { counted, start, total } = tally;
    this.checkTotal(tally, this.past.showsPolicies(node) ? this.past.policyNode : undefined);
    const windows = this.windows(total);
    if (counted) {
      this.checkWindow(node, tally);
      const chain = this.chain(total, node.core, start);
      this.leave(node, chain, node.sums.get(total.name) ?? null, 0n);
      chain.proven = false;
      return;
    }
    windows.accepted = [start, windows.latest].reduce(later, windows.accepted);
    for (const chain of this.chains.values()) {
      if (this.windows(chain.total) === windows && chain.start === windows.latest) chain.proven = false;
    }
  }

  /** Step 2. */
  followAbsent(node, { previous, total }, chain) {
    const id = hex(previous);
    need(!chain.replaced.has(id), "stale-sum", `${node.ref} adds to a sum that was replaced`);
    const isOwn = entry(this.absent, [total.name, id], () => chain) === chain;
    need(!this.past.indexOf.has(id) && isOwn, "tally", `${node.ref} cites a node that left no such sum`);
    const showsSettings = this.past.showsAll(node, `${node.core.partition}/_total`);
    need(!showsSettings || !this.showsPlace(node, total), "no-such-node", `${node.ref} cites a sum that does not exist`);
    this.advance(chain, id);
    Object.assign(chain, { value: null, least: showsSettings ? chain.least : 0n, proven: false });
  }

  /** Step 3. Gives the tally's sum. */
  added(node, { total }, { least, value }, amount) {
    const opened = node.sums.get(total.name) ?? null;
    const worked = value === null || amount === null ? null : value + amount;
    const holds = opened === null || (opened === (worked ?? opened) && opened >= least + (amount ?? 0n));
    need(holds, "wrong-sum", `the sum of ${node.ref} is not what its amount makes`);
    return opened ?? worked;
  }

  /** "Proven sums", but for the conditions on the chain and on the step's amount. */
  isProvable(node, { start, total }) {
    const { indexOf, nodes, origin, resumed } = this.past;
    const { accepted, reached } = this.windows(total);
    const began = nodes.get(refOf(node.core.partition, total.since))?.core.kind === "policy" ? indexOf.get(hex(total.since)) : -1n;
    const { before, containing } = anchorsAround(this.sections, origin, node.places.get(origin));
    const wasOver = total.window && before.some((time) => time >= windowAfter(total.window, start) + GRACE);
    return this.showsPlace(node, total) && this.past.showsPolicies(node) && (resumed === undefined || began > resumed) &&
      start > accepted && start <= (containing ?? 0n) && !wasOver &&
      [windowOf(total.window, node.core.time), reached].includes(start);
  }

  checkTally(step, tally) {
    const { shown: node, core } = step;
    const { counted, previous, start, total } = tally;
    const { refusal } = node.core;
    this.checkTotal(tally, step.policyNode);
    this.checkWindow(node, tally);
    const chain = this.chain(total, core, start);
    if (hex(previous) !== chain.newest) this.followAbsent(node, tally, chain);
    const due = refusal && !counted ? { amount: 0n } : share(step, total.name);
    const amount = counted ? due.amount || null : 0n;
    const sum = this.added(node, tally, chain, amount);
    const evaluated = chain.evaluated && due.lacks !== "evaluation";
    const isInDoubt = due.lacks ? due.lacks !== "evaluation" : counted !== due.amount > 0n;
    const proven = chain.proven && !isInDoubt && this.isProvable(node, tally);
    if (!proven) this.past.gap(node, "total");
    if (!evaluated) this.past.findings.notEvaluated(node.ref);
    if (!refusal) Object.assign(chain, { evaluated, proven });
    if (counted && !refusal) this.leave(node, chain, sum, chain.least + (amount ?? 0n));
    else if (chain.value === null && sum !== null && amount !== null) chain.value = chain.least = sum - amount;
  }

  check(node) {
    if (node.core.total) this.checkSetting(node);
    if (!node.judged.decision) return;
    const step = new Step(node, this.past.nodes);
    const tallies = talliesOf(node);
    for (const tally of tallies) this.checkTally(step, tally);
    for (const total of node.core.refusal ? [] : totalsInForce(step.policyNode)) {
      const { amount, lacks } = share(step, total.name);
      if (amount === 0n || tallies.some((tally) => tally.total.name === total.name)) continue;
      this.chain(total, node.core, this.due(total, node.core))[lacks === "evaluation" ? "evaluated" : "proven"] = false;
    }
  }

  report(partition) {
    return [...this.chains.values()].filter(({ isShown }) => isShown).map(({ evaluated, holder, proven, start, total, value }) => ({
      partition, name: total.name, holder, start: total.window ? new Date(Number(start / 1000n)).toISOString().replace(".000", "") : null,
      sum: value === null ? null : sumText(value), proven: proven && evaluated,
    }));
  }
}

module.exports = { Totals };
