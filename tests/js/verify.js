#!/usr/bin/env node
// A second verifier of .fedproof bundles, written from docs/formats/. README.md says what it leaves out.
const fs = require("node:fs");
const { parseArgs } = require("node:util");
const { readBundle } = require("./bundle");
const { NewerFormat, Refused, need } = require("./bytes");
const { Completeness } = require("./completeness");
const { checkHistories, checkNodes, checkQuorum, gather } = require("./graph");
const { Manifest } = require("./manifest");
const { isLineage, isRef } = require("./names");
const { parseNote } = require("./note");
const { checkOneHistory, checkSection, refuseFork } = require("./sections");
const { splitFile } = require("./statements");

const USAGE = "usage: node verify.js BUNDLE --trust MANIFEST [--expect LINEAGE|REF]...\n       node verify.js --batch JOBS.json";
const EXIT = { verified: 0, invalid: 1, error: 2, insufficient: 3, untrusted: 4 };
const CODES = {
  untrusted: ["manifest", "untrusted-head"],
  insufficient: ["no-quorum", "missing-node", "no-census", "generation-gap", "incomplete-run", "no-such-run"],
};
const LEFT_OUT = ["decisions", "timestamps"];

const verdictOf = (code) => Object.keys(CODES).find((verdict) => CODES[verdict].includes(code)) ?? "invalid";
const worstOf = (findings) =>
  ["invalid", "untrusted", "insufficient"].find((verdict) => findings.some((one) => one.verdict === verdict)) ?? "verified";

/** Run `check`, and make a finding of its refusal. */
function attempt(check, find) {
  try {
    return check();
  } catch (error) {
    if (!(error instanceof Refused)) throw error;
    find(error.code, error.message);
    return undefined;
  }
}

/** The pin with all of the bundle's versions or, if one is refused, with none. */
function extended(pin, versions, find) {
  for (const version of versions) {
    need(parseNote(version, "malformed").text !== pin.texts[0], "malformed", "a bundle holds version 1");
  }
  return attempt(() => new Manifest([...pin.versions, ...versions]), find) ?? pin;
}

function examine(file, pin, expect, find, verdict) {
  const bundle = readBundle(file);
  const manifest = bundle.manifests.length ? extended(pin, bundle.manifests, find) : pin;
  if (bundle.fork) refuseFork(bundle.fork, manifest);
  const sections = bundle.sections.map((section) => checkSection(section, manifest, find)).filter(Boolean);
  checkOneHistory(sections);
  const nodes = gather(sections);
  const proven = sections.flatMap(({ proofs }) => proofs.map(({ lineage }) => lineage));
  checkNodes(nodes, sections);
  if (verdict() !== "untrusted") {
    need(nodes.size > 0 || proven.length > 0, "proves-nothing", "the bundle proves nothing");
    checkHistories(nodes, sections.flatMap(({ histories }) => histories));
  }
  checkQuorum(nodes, sections, expect, find);
  const completeness = new Completeness(sections, nodes, manifest);
  for (const name of expect) {
    if (isRef(name)) completeness.expectRef(name, find);
    else completeness.expectLineage(name, find);
  }
  if (nodes.size === 0 && verdict() === "verified") completeness.expectAnAnswer(proven, find);
  const opened = [...nodes].map(([ref, node]) => [ref, node.opened.sort()]);
  return { nodes: Object.fromEntries(opened), runs: completeness.whole() };
}

/** The report on a bundle's bytes: `nodes` maps each ref to its open fields, and `runs` are whole. */
function verify(file, trust, expect = []) {
  const findings = [];
  const find = (code, message) => findings.push({ code, verdict: verdictOf(code), message });
  try {
    need(expect.every((name) => isRef(name) || isLineage(name)), "expect", "expect a lineage or a ref");
    const pin = new Manifest(splitFile(trust));
    const shown = attempt(() => examine(file, pin, expect, find, () => worstOf(findings)), find);
    const verdict = worstOf(findings);
    const authentic = verdict === "verified" || verdict === "insufficient";
    return { verdict, findings, ...(authentic ? shown : { nodes: {}, runs: [] }), left_out: LEFT_OUT };
  } catch (error) {
    if (!(error instanceof Refused || error instanceof NewerFormat)) throw error;
    return { verdict: "error", findings: [{ code: error.code ?? "newer-format", message: error.message }] };
  }
}

function main() {
  const options = { trust: { type: "string" }, batch: { type: "string" }, expect: { type: "string", multiple: true } };
  const { values, positionals } = parseArgs({ options, allowPositionals: true });
  const run = ({ bundle, trust, expect }) => verify(fs.readFileSync(bundle), fs.readFileSync(trust), expect);
  if (values.batch) {
    console.log(JSON.stringify(JSON.parse(fs.readFileSync(values.batch)).map(run)));
    return 0;
  }
  if (positionals.length !== 1 || !values.trust) throw new Error(USAGE);
  const report = run({ bundle: positionals[0], ...values });
  console.log(JSON.stringify(report, null, 2));
  return EXIT[report.verdict];
}

if (require.main === module) {
  try {
    process.exitCode = main();
  } catch (error) {
    console.error(error.message);
    process.exitCode = EXIT.error;
  }
}

module.exports = { verify };
