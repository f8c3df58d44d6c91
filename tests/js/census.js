// Census roots and proofs: docs/formats/bundle.md, "Census".
const { LIMIT, ZERO, groupBy, isSortedSet, label, need, sha256, u64 } = require("./bytes");
const { isLineage, isUnder } = require("./names");

const check = (condition, message) => need(condition, "census", message);
const tagged = (use, ...parts) => sha256(label(`census/${use}`), ...parts);
const isZero = (digest) => digest.equals(ZERO);
const isDigest = (digest) => digest.length === 32 && !isZero(digest);
const bit = (key, depth) => (key[depth >> 3] >> (7 - (depth & 7))) & 1;
const directoryHash = (run, below) => (isZero(run) && isZero(below) ? ZERO : tagged("directory", run, below));

function trie(members, depth) {
  if (members.length === 0) return ZERO;
  if (members.length === 1) return tagged("entry", members[0].key, members[0].value);
  const half = (side) => trie(members.filter(({ key }) => bit(key, depth) === side), depth + 1);
  return tagged("branch", half(0), half(1));
}

/** The directory hash of `lineage`, from every run at or under it. */
function directory(lineage, runs) {
  const own = runs.find((run) => run.lineage === lineage);
  const below = groupBy(runs.filter((run) => run !== own), (run) => run.lineage.slice(lineage.length + 1).split("/")[0]);
  const members = [...below].map(([segment, inside]) => ({
    key: sha256(segment),
    value: directory(`${lineage}/${segment}`, inside),
  }));
  return directoryHash(own ? tagged("run", u64(own.count), own.root) : ZERO, trie(members, 0));
}

function climb({ run, siblings, otherKey, otherValue }, key, below) {
  check(siblings.length <= 256 && siblings.every((sibling) => sibling.length === 32), "wrong siblings");
  check(!siblings.at(-1)?.equals(ZERO) && (run.length === 0 || isDigest(run)), "a level spells out ZERO");
  let top = isZero(below) ? ZERO : tagged("entry", key, below);
  if (otherKey.length || otherValue.length) {
    check(isZero(below) && otherKey.length === 32 && isDigest(otherValue), "the other entry is malformed");
    check(!otherKey.equals(key) && siblings.every((_, d) => bit(otherKey, d) === bit(key, d)), "the other entry is elsewhere");
    top = tagged("entry", otherKey, otherValue);
  }
  for (let d = siblings.length - 1; d >= 0; d--) {
    top = bit(key, d) ? tagged("branch", siblings[d], top) : tagged("branch", top, siblings[d]);
  }
  const above = directoryHash(run.length ? run : ZERO, top);
  check(!isZero(above), "a level is empty");
  return above;
}

function checkCensusProof(partition, root, { lineage, levels, runs }) {
  check(isLineage(lineage) && isUnder(lineage, partition), "the proof is of another partition");
  check(isSortedSet(runs.map((run) => run.lineage)), "the runs are no sorted set");
  for (const run of runs) {
    check(isLineage(run.lineage) && isUnder(run.lineage, lineage), "a run is outside the proof");
    check(run.count > 0n && run.count < LIMIT && run.root.length === 32, "a run is malformed");
  }
  const path = lineage.slice(partition.length).split("/").slice(1);
  check(runs.length ? levels.length === path.length : levels.length <= path.length, "wrong number of levels");
  const top = levels.reduceRight((below, level, i) => climb(level, sha256(path[i]), below), directory(lineage, runs));
  check(top.equals(root), "the census proof does not hold");
}

module.exports = { checkCensusProof, directory };
