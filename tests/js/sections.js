// The checks under "Sections" in docs/formats/bundle.md.
const { ALGORITHMS, NewerFormat, hex, need } = require("./bytes");
const { checkBody } = require("./body");
const { checkCensusProof } = require("./census");
const { idOf, parseHeader } = require("./header");
const { parseHead } = require("./note");
const { checkSums } = require("./tallies");
const { consistent, includes } = require("./tree");

/** The section's entries and its census, parsed and proved to be under `head`. */
function provenEntries({ census, entries, inclusion }, head) {
  const leaves = [...entries];
  if (census.length) {
    const last = leaves.at(-1);
    if (last?.index === head.size - 1n) need(last.header.equals(census), "census", "the last entry is not the census");
    else leaves.push({ index: head.size - 1n, header: census, body: null, sums: [] });
  }
  const rising = leaves.every(({ index }, i) => index >= 0n && index < (leaves[i + 1]?.index ?? head.size));
  need(rising, "malformed", "the indexes do not rise, or pass the head");
  try {
    const nodes = leaves.map((entry) => ({ ...entry, ...parseHeader(entry.header) }));
    need(includes(head, nodes, inclusion.hashes), "inclusion", "the inclusion proof does not hold");
    return nodes;
  } catch (error) {
    const hashedBy = (algorithm) => leaves.map(({ index, header }) => ({ index, id: idOf(algorithm, header) }));
    const proven = (algorithm) => includes(head, hashedBy(algorithm), inclusion.hashes);
    need(!(error instanceof NewerFormat) || [...ALGORITHMS.values()].some(proven), "inclusion", "a header is damaged");
    throw error;
  }
}

/** The later heads, once every proof that ties the section's head to another size holds. */
function laterHeads(section, head) {
  const holds = (condition) => need(condition, "consistency", "a consistency proof does not hold");
  for (const prefix of section.prefix) holds(prefix.size > 0n && consistent(prefix, head, prefix.hashes));
  for (const stamp of section.timestamp) {
    const isOwn = !(stamp.size || stamp.root.length || stamp.hashes.length);
    holds(isOwn || (stamp.size > head.size && consistent(head, stamp, stamp.hashes)));
  }
  return section.consistency.map(({ note, hashes }) => {
    const later = parseHead(note);
    holds(later.origin === head.origin && consistent(head, later, hashes));
    return later;
  });
}

function checkOwnership(manifest, partition, nodes, proofs) {
  for (const { algorithm, core } of nodes) {
    need(core.partition === partition, "not-owned", "a node is of another partition");
    need(algorithm === manifest.listed.get(partition).algorithm, "algorithm", "a node has the wrong algorithm");
  }
  for (const { lineage } of [...nodes.map(({ core }) => core), ...proofs.flatMap(({ runs }) => runs)]) {
    need(manifest.owns(partition, lineage), "not-owned", `${partition} does not own ${lineage}`);
  }
}

function checkCensuses(section, nodes) {
  for (const { core, index } of nodes.filter((node) => node.core.census)) {
    need(core.census.size === index && core.lineage === `${core.partition}/_census`, "census", "a census is misplaced");
  }
  if (!section.census.length && !section.censusProof.length) return;
  const { core } = nodes.at(-1);
  need(section.census.length && core.census, "census", "the head is no anchor");
  for (const proof of section.censusProof) checkCensusProof(core.partition, core.census.root, proof);
}

/** What the section proves, or null if the manifest does not vouch for its head. */
function checkSection(section, manifest, findings) {
  const head = parseHead(section.note);
  const nodes = provenEntries(section, head);
  for (const node of nodes) if (node.body) checkBody(node, node.body);
  nodes.forEach(checkSums);
  const later = laterHeads(section, head);
  const judged = later.map((other) => manifest.judge(other));
  judged.push(manifest.judge(head, judged.find(Boolean)));
  if (judged.includes(null)) findings.refused({ code: "untrusted-head", message: `the manifest does not vouch for a head of ${head.origin}` });
  checkCensuses(section, nodes);
  if (!judged.at(-1)) return null;
  const { partition, generation } = manifest.terms.find(({ origin }) => origin === head.origin);
  checkOwnership(manifest, partition, nodes, section.censusProof);
  return {
    head, partition, generation,
    prefixes: section.prefix,
    later: later.filter((_, i) => judged[i]),
    isAnchor: section.census.length > 0,
    leaves: nodes,
    nodes: nodes.slice(0, section.entries.length),
    proofs: section.censusProof,
    histories: section.history,
    quorate: judged.filter((result) => result?.quorate),
    witnessed: judged.some((result) => result?.quorate),
    own: judged.at(-1),
    lost: manifest.lastLost(partition, generation, [head, ...section.prefix]),
  };
}

function checkOneHistory(sections) {
  const seen = new Map();
  function settle(place, value) {
    need((seen.get(place) ?? value) === value, "fork", `two values for the ${place}`);
    seen.set(place, value);
  }
  for (const { head, later, leaves, prefixes } of sections) {
    for (const { size, root } of [head, ...prefixes, ...later]) settle(`root ${size} of ${head.origin}`, hex(root));
    for (const { index, id } of leaves) settle(`entry ${index} of ${head.origin}`, hex(id));
  }
}

module.exports = { checkOneHistory, checkSection };
