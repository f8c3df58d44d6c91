// A policy's node: docs/formats/node.md, "Policy".
const { isDeepStrictEqual } = require("node:util");
const { isOpen, valueOf } = require("./body");
const { EMPTY, need, sortedSet } = require("./bytes");
const { isSameTotal, totalsInForce } = require("./tallies");
const { readTables } = require("./toml");

const SELECTORS = "fednode:selectors";
const TABLE = "fednode:table/";
const SELECTING = new Map(Object.entries({
  rule: ["when"], gate: ["from", "to"], clear: ["label"], zone: ["name"], total: ["name", "when", "per", "window"], label: ["name", "when"],
}));
const OTHER_KEYS = {
  rule: ["name", "require", "language", "reason", "warn", "approvals", "approver", "approval_expires"],
  gate: ["require", "language", "reason"],
  clear: ["require", "language", "reason"],
  zone: ["fan_out"],
  total: ["add"],
  label: [],
};
const REQUIRED = {
  rule: ["name", "require"], gate: ["from", "to"], clear: ["label", "require"], zone: ["name", "fan_out"], total: ["name"], label: ["name"],
};
const TYPES = { warn: "boolean", fan_out: "number", approvals: "number" };
const STRING_OR_COMMENT = {
  cel: /((?<![\w.])[bB]?[rR](?:'''.*?'''|""".*?"""|'[^'\n]*'|"[^"\n]*")|'''(?:\\.|[^\\])*?'''|"""(?:\\.|[^\\])*?"""|'(?:\\.|[^\\'\n])*'|"(?:\\.|[^\\"\n])*"|`[^`\n]*`)|\/\/[^\n]*/gs,
  datalog: /("(?:\\.|[^\\"\n])*")|\/\/[^\n]*/g,
};

/** Something that a judgement needs and does not have. `needs` is a row of "What a rule can lack". */
class Lack extends Error {
  constructor(needs) {
    super(needs);
    this.needs = needs;
  }
}

const withoutComments = (language, text) => text.replace(STRING_OR_COMMENT[language], (_, string) => string ?? "");
const only = (values, wanted) => Object.fromEntries(Object.entries(values).filter(([key]) => wanted(key)));

function isTable(kind, values) {
  const keys = SELECTING.has(kind) ? [...SELECTING.get(kind), ...OTHER_KEYS[kind]] : [];
  const fits = ([key, value]) => keys.includes(key) && typeof value === (TYPES[key] ?? "string");
  return keys.length > 0 && Object.entries(values).every(fits) && ["cel", "datalog", "wasm"].includes(values.language ?? "cel");
}

/** The values of the fields that a source gives, modules apart. */
function partsOf(source) {
  const read = readTables(source);
  const tables = [...(read ?? [])].flatMap(([kind, all]) => all.map((values) => [kind, values]));
  if (!read || !tables.every(([kind, values]) => isTable(kind, values))) throw new Lack("evaluation");
  const modules = sortedSet(tables.filter(([, { language }]) => language === "wasm").map(([, values]) => values.require ?? ""));
  const parts = new Map([[SELECTORS, []]]);
  for (const [number, [kind, values]] of tables.entries()) {
    const { language = "cel", require: text } = values;
    for (const key of ["when", "add", "approver"]) if (values[key]) values[key] = withoutComments("cel", values[key]);
    if (text) values.require = language === "wasm" ? `${modules.indexOf(text)}.wasm` : withoutComments(language, text);
    const selects = (key) => SELECTING.get(kind).includes(key);
    parts.get(SELECTORS).push({ table: kind, ...only(values, selects) });
    parts.set(TABLE + number, only(values, (key) => !selects(key)));
  }
  return parts;
}

/** Refuses an opened source that disagrees with the parts. */
function checkSource({ fields }) {
  if (!fields?.has(SELECTORS) || !isOpen(fields.get("source"))) return;
  const source = valueOf(fields.get("source"));
  need(typeof source === "string", "policy-source", "a policy's source is no text");
  const parts = partsOf(source);
  const stored = [...fields.values()].filter(({ name }) => name === SELECTORS || name.startsWith(TABLE));
  const agrees = (field) => parts.has(field.name) && (!isOpen(field) || isDeepStrictEqual(valueOf(field), parts.get(field.name)));
  need(stored.length === parts.size && stored.every(agrees), "policy-source", "a policy's source is not what its parts say");
}

/** A function from a part's name to its value, which is null if the part is closed. */
function reader(fields) {
  if (!fields) throw new Lack("policy text");
  const opened = (name) => (fields.get(name)?.commitment.length ? null : fields.has(name) && valueOf(fields.get(name)));
  if (fields.has(SELECTORS)) return opened;
  const source = opened("source");
  if (source === null) throw new Lack("policy text");
  need(typeof source === "string", "decision", "a cited policy has no source");
  const parts = partsOf(source);
  return (name) => parts.get(name);
}

/** Each table's keys, with its kind as `table`. A `closed` one has only its selectors. */
function tablesOf({ fields }) {
  const part = reader(fields);
  const selectors = part(SELECTORS);
  if (selectors === null) throw new Lack("policy text");
  if (!Array.isArray(selectors)) throw new Lack("evaluation");
  return selectors.map((selector, number) => {
    const { table, ...selecting } = selector ?? {};
    const rest = part(TABLE + number);
    const values = { ...selecting, ...rest };
    const selects = (key) => SELECTING.get(table).includes(key);
    const isSound = isTable(table, values) && Object.keys(selecting).every(selects) && !Object.keys(rest ?? {}).some(selects) &&
      rest !== false && REQUIRED[table].every((key) => key in values || (rest === null && !selects(key)));
    if (!isSound) throw new Lack("evaluation");
    const module = values.language === "wasm" && fields.get(`fednode:module/${values.require?.replace(/\.wasm$/, "")}`);
    return rest === null || (module && !isOpen(module)) ? { table, ...selecting, closed: true } : { table, ...values };
  });
}

const hasTerms = (rule) => "approver" in rule || "approval_expires" in rule || (rule.approvals ?? 1) !== 1;

/** Refuses an outline that is not that of the open tables. */
function checkOutline(node) {
  let policy;
  try {
    policy = new Policy(node);
  } catch (error) {
    if (error instanceof Lack) return;
    throw error;
  }
  const { labels = [], totals = [] } = node.core.policy ?? {};
  const declared = policy.totals.map(({ name, per = "partition", window = "" }) => ({ name, per, window }));
  const agrees = isDeepStrictEqual(labels, sortedSet(policy.labels.map(({ name }) => name))) &&
    totals.length === declared.length && totals.every((total) => declared.some((one) => isSameTotal(one, total)));
  need(agrees && (node.core.policy || !policy.rules.some(hasTerms)), "policy-outline", "a policy's outline is not that of its tables");
}

/** Refuses a total that does not go on from the `previous` policy, which is null for the first. */
function checkSince({ core }, previous) {
  for (const total of core.policy?.totals ?? []) {
    const since = totalsInForce(previous).find((one) => isSameTotal(one, total))?.since ?? EMPTY;
    need(total.since.equals(since), "policy-outline", `${total.name} does not follow from the policy before`);
  }
}

class Policy {
  /** With no node, it is the policy of a partition that has set none. */
  constructor(node) {
    const tables = node ? tablesOf(node) : [];
    const every = (kind) => tables.filter(({ table }) => table === kind);
    this.rules = every("rule");
    this.gates = every("gate").map((gate) => ({ ...gate, name: `gate:${gate.from}->${gate.to}` }));
    this.clearances = every("clear").map((clear) => ({ ...clear, name: `clear:${clear.label}` }));
    this.zones = every("zone");
    this.totals = every("total");
    this.labels = every("label");
  }

  gatesFor(source, destination) {
    const tiers = [[[source, destination]], [["*", destination], [source, "*"]], [["*", "*"]]];
    const gatesIn = (tier) => tier.flatMap((pair) => this.gates.filter(({ from, to }) => from === pair[0] && to === pair[1]));
    return tiers.map(gatesIn).find((gates) => gates.length) ?? [];
  }

  clearanceFor(name) {
    return this.clearances.find(({ label }) => label === name);
  }

  fanOut(zone) {
    const table = this.zones.find(({ name }) => name === zone) ?? this.zones.find(({ name }) => name === "*");
    if (table?.closed) throw new Lack("policy text");
    return table?.fan_out ?? 64;
  }
}

module.exports = { Lack, Policy, checkOutline, checkSince, checkSource };
