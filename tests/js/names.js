// Partitions, lineages and refs: docs/formats/node.md, "Names".
const { ALGORITHMS, hex } = require("./bytes");

function isPartition(name) {
  const segments = name.split("/");
  return name.length <= 200 && segments.length <= 16 && !segments.includes("delegated", 1) &&
    segments.every((segment) => /^[a-z0-9][a-z0-9._-]*$/.test(segment));
}

function isLineage(name) {
  const segments = name.split("/");
  return name.length <= 1024 && segments.length <= 32 &&
    segments.every((segment) => /^[A-Za-z0-9._~:=+,-]+$/.test(segment) && !/^\.\.?$/.test(segment));
}

function isRef(text) {
  const match = /^(.*)@(sha256:[0-9a-f]{64}|sha3-512:[0-9a-f]{128})$/.exec(text);
  return match !== null && isPartition(match[1]);
}

const isUnder = (lineage, prefix) => lineage === prefix || lineage.startsWith(`${prefix}/`);
const refOf = (partition, id) => `${partition}@${ALGORITHMS.get(id.length)}:${hex(id)}`;

/** The longest of `prefixes` that `lineage` is under. */
const ownerAmong = (prefixes, lineage) =>
  [...prefixes].filter((prefix) => isUnder(lineage, prefix)).sort((a, b) => b.length - a.length)[0];

module.exports = { isLineage, isPartition, isRef, isUnder, ownerAmong, refOf };
