#!/usr/bin/env node
// A second verifier of .fedproof bundles, written from docs/formats/. README.md says what it leaves out.
const fs = require("node:fs");
const { parseArgs } = require("node:util");
const { isOpen } = require("./body");
const { readBundle } = require("./bundle");
const { NewerFormat, Refused, Unsupported, need } = require("./bytes");
const { Completeness } = require("./completeness");
const { Expectations } = require("./expectations");
const { Findings } = require("./findings");
const { refuseFork } = require("./forks");
const { checkHistories, checkNodes, checkQuorum, gather, logsOf, noteCutEdges } = require("./graph");
const { Manifest } = require("./manifest");
const { isLineage, isRef } = require("./names");
const { parseNote } = require("./note");
const { checkDecisions } = require("./past");
const { checkGrowth } = require("./periods");
const { checkOneHistory, checkSection } = require("./sections");
const { Standing } = require("./standing");
const { splitFile } = require("./statements");
const { reportedTime } = require("./time");

const USAGE = `usage: node verify.js BUNDLE --trust MANIFEST [--expect LINEAGE|REF]...
           [--expect-absent LINEAGE]... [--allow CODE]... [--strict]
       node verify.js --batch JOBS.json`;
const EXIT = { verified: 0, invalid: 1, error: 2, insufficient: 3, untrusted: 4 };

/** Run `check`, and make a finding of its refusal. */
function attempt(check, findings) {
  try {
    return check();
  } catch (error) {
    if (!(error instanceof Refused)) throw error;
    findings.refused(error);
    return undefined;
  }
}

/** The pin with all of the bundle's versions or, if one is refused, with none. */
function extended(pin, versions, findings) {
  for (const version of versions) {
    need(parseNote(version, "malformed").text !== pin.texts[0], "malformed", "a bundle holds version 1");
  }
  return attempt(() => new Manifest([...pin.versions, ...versions]), findings) ?? pin;
}

/** The whole runs, but for those that a recovery cut, and a list of policies that only came along. */
function reportedRuns(nodes, runs, proven, expect) {
  const deciders = [...nodes.values()].filter(({ judged }) => judged.decision).map(({ core }) => core.partition);
  const unasked = new Set(deciders.filter((partition) => !proven.includes(partition)).map((partition) => `${partition}/_policy`));
  const isReported = ([lineage, [first]]) => (expect.includes(lineage) || !unasked.has(lineage)) && !runs.beganBeforeGap(first.origin, lineage);
  return [...runs.whole].filter(isReported).map(([lineage]) => lineage).sort();
}

function examine(file, pin, { expect, absent }, findings) {
  const bundle = readBundle(file);
  const manifest = bundle.manifests.length ? extended(pin, bundle.manifests, findings) : pin;
  if (bundle.fork) refuseFork(bundle.fork, manifest);
  const sections = bundle.sections.map((section) => checkSection(section, manifest, findings)).filter(Boolean);
  checkOneHistory(sections);
  const [nodes, logs] = [gather(sections), logsOf(sections)];
  const proven = sections.flatMap(({ proofs }) => proofs.map(({ lineage }) => lineage));
  checkNodes(nodes, logs);
  if (findings.isAuthentic) {
    need(nodes.size > 0 || proven.length > 0, "proves-nothing", "the bundle proves nothing");
    noteCutEdges(nodes, checkHistories(nodes, sections.flatMap(({ histories }) => histories)), findings);
  }
  const runs = new Completeness(sections, logs, nodes);
  checkGrowth(sections);
  const expected = new Expectations(manifest, nodes, runs, findings);
  const required = new Set([...expect.filter(isRef), ...expect.filter(isLineage).flatMap((name) => expected.requireLineage(name))]);
  const ancestors = expect.filter(isRef).flatMap((ref) => expected.requireAncestry(ref));
  const standing = new Standing(nodes, new Set([...required, ...ancestors, ...[...runs.whole.values()].flat().map(({ ref }) => ref)]), required);
  const totals = checkDecisions(logs, { nodes, runs, sections, standing, findings });
  absent.forEach((lineage) => expected.requireAbsent(lineage));
  checkQuorum(nodes, sections, required, findings);
  standing.noteSelection(findings);
  const settles = [...proven, ...absent].some((lineage) => expected.isListed(lineage)) || (runs.listed.size && !runs.resumedAt.size);
  if (!nodes.size && !settles && findings.verdict === "verified") proven.forEach((lineage) => expected.requireList(lineage));
  const opened = [...nodes].map(([ref, { fields }]) => [ref, [...(fields?.values() ?? [])].filter(isOpen).map(({ name }) => name)]);
  const whole = reportedRuns(nodes, runs, proven, [...expect, ...absent]);
  return { nodes: Object.fromEntries(opened), runs: whole, totals, as_of: reportedTime(sections) };
}

/** The report on a bundle's bytes: `nodes` maps each ref to its open fields, and `runs` are whole. */
function verify(file, trust, { expect = [], expect_absent: absent = [], allow = [], strict = false } = {}) {
  try {
    need(expect.every((name) => isRef(name) || isLineage(name)), "expect", "expect a lineage or a ref");
    need(absent.every(isLineage), "expect", "expect the absence of a lineage");
    const findings = new Findings(allow, strict);
    const pin = new Manifest(splitFile(trust));
    const shown = attempt(() => examine(file, pin, { expect, absent }, findings), findings);
    return { ...findings.report(), ...(findings.isAuthentic ? shown : { nodes: {}, runs: [], totals: [], as_of: null }) };
  } catch (error) {
    if (!(error instanceof Refused || error instanceof NewerFormat || error instanceof Unsupported)) throw error;
    return { verdict: "error", findings: [{ code: error.code ?? "newer-format", message: error.message }] };
  }
}

function main() {
  const [one, many] = [{ type: "string" }, { type: "string", multiple: true }];
  const options = { trust: one, batch: one, expect: many, "expect-absent": many, allow: many, strict: { type: "boolean" } };
  const { values, positionals } = parseArgs({ options, allowPositionals: true });
  const run = ({ bundle, trust, ...asked }) => verify(fs.readFileSync(bundle), fs.readFileSync(trust), asked);
  if (values.batch) {
    console.log(JSON.stringify(JSON.parse(fs.readFileSync(values.batch)).map(run)));
    return 0;
  }
  if (positionals.length !== 1 || !values.trust) throw new Error(USAGE);
  const report = run({ bundle: positionals[0], ...values, expect_absent: values["expect-absent"] });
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
