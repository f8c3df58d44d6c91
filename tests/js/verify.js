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
const { checkOneHistory, checkSection, refuseFork } = require("./sections");

const USAGE = "usage: node verify.js BUNDLE --trust MANIFEST [--expect LINEAGE|REF]...\n       node verify.js --batch JOBS.json";
const EXIT = { verified: 0, invalid: 1, error: 2, insufficient: 3, untrusted: 4 };
const CODES = {
  untrusted: ["manifest", "untrusted-head"],
  insufficient: ["no-quorum", "missing-node", "no-census", "generation-gap", "incomplete-run", "no-such-run", "incomplete-list"],
};
const LEFT_OUT = ["decisions", "timestamps", "zones of annotations"];

const verdictOf = (code) => Object.keys(CODES).find((verdict) => CODES[verdict].includes(code)) ?? "invalid";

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

function examine(file, manifest, expect, find) {
  const bundle = readBundle(file);
  for (const version of bundle.manifests) {
    need(!/^.*\nversion 1\n/.test(version.toString()), "malformed", "a bundle cannot bring its own first manifest");
    attempt(() => manifest.add(version), find);
  }
  if (bundle.fork) refuseFork(bundle.fork, manifest);
  const sections = bundle.sections.map((section) => checkSection(section, manifest, find));
  checkOneHistory(sections);
  const nodes = gather(sections);
  const proven = sections.flatMap(({ proofs }) => proofs.map(({ lineage }) => lineage));
  need(nodes.size > 0 || proven.length > 0, "proves-nothing", "the bundle proves nothing");
  checkNodes(nodes);
  checkHistories(nodes, sections.flatMap(({ histories }) => histories));
  checkQuorum(nodes, sections, expect, find);
  const completeness = new Completeness(sections, nodes, manifest);
  for (const name of expect) {
    if (isRef(name)) completeness.expectRef(name, find);
    else completeness.expectLineage(name, find);
  }
  if (nodes.size === 0 && !proven.some((lineage) => completeness.survey(lineage).covered)) {
    for (const lineage of proven) completeness.expectList(lineage, find);
  }
  const opened = [...nodes].map(([ref, node]) => [ref, node.opened.sort()]);
  return { nodes: Object.fromEntries(opened), runs: completeness.whole() };
}

/** The report on a bundle's bytes: `nodes` maps each ref to its open fields, and `runs` are whole. */
function verify(file, trust, expect = []) {
  const findings = [];
  const find = (code, message) => findings.push({ code, verdict: verdictOf(code), message });
  try {
    need(expect.every((name) => isRef(name) || isLineage(name)), "expect", "expect a lineage or a ref");
    const manifest = new Manifest(trust);
    const shown = attempt(() => examine(file, manifest, expect, find), find);
    const found = (verdict) => findings.some((finding) => finding.verdict === verdict);
    const verdict = ["invalid", "untrusted", "insufficient"].find(found) ?? "verified";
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
