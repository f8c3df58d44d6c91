// The log's tree and its proofs: docs/formats/log.md. Sizes and indexes are BigInts.
const { sha256 } = require("./bytes");

const EMPTY_ROOT = sha256();
const leaf = (entry) => sha256([0], entry);
const branch = (left, right) => sha256([1], left, right);
const middle = (lo, hi) => lo + (1n << BigInt((hi - lo - 1n).toString(2).length - 1));
const wellSized = (hashes) => hashes.every((item) => item.length === 32);

function rootOf(entries) {
  if (entries.length <= 1) return entries.length ? leaf(entries[0]) : EMPTY_ROOT;
  const cut = Number(middle(0n, BigInt(entries.length)));
  return branch(rootOf(entries.slice(0, cut)), rootOf(entries.slice(cut)));
}

/** Whether a multi-proof puts each of `chosen`, `{index, id}` with rising indexes, under `head`. */
function includes(head, chosen, hashes) {
  let used = 0;
  function rebuild(lo, hi, inside) {
    if (inside.length === 0) return hashes[used++] ?? EMPTY_ROOT;
    if (hi - lo === 1n) return leaf(inside[0].id);
    const cut = middle(lo, hi);
    const left = rebuild(lo, cut, inside.filter(({ index }) => index < cut));
    return branch(left, rebuild(cut, hi, inside.filter(({ index }) => index >= cut)));
  }
  const rising = chosen.every(({ index }, i) => index < (chosen[i + 1]?.index ?? head.size));
  return chosen.length > 0 && rising && wellSized(hashes) &&
    rebuild(0n, head.size, chosen).equals(head.root) && used === hashes.length;
}

/** Whether the tree `later` extends the tree `earlier`. Each is `{size, root}`. */
function consistent(earlier, later, hashes) {
  if (earlier.size > later.size || !wellSized([earlier.root, later.root, ...hashes])) return false;
  if (earlier.size === 0n && !earlier.root.equals(EMPTY_ROOT)) return false;
  if (earlier.size === later.size) return hashes.length === 0 && earlier.root.equals(later.root);
  if (earlier.size === 0n) return hashes.length === 0;
  const onLeft = [];
  let [lo, hi] = [0n, later.size];
  while (hi !== earlier.size) {
    const cut = middle(lo, hi);
    onLeft.unshift(earlier.size > cut);
    [lo, hi] = earlier.size > cut ? [cut, hi] : [lo, cut];
  }
  const [seed, ...halves] = lo === 0n ? [earlier.root, ...hashes] : hashes;
  if (!seed || halves.length !== onLeft.length) return false;
  let [before, after] = [seed, seed];
  halves.forEach((half, i) => {
    if (onLeft[i]) before = branch(half, before);
    after = onLeft[i] ? branch(half, after) : branch(after, half);
  });
  return before.equals(earlier.root) && after.equals(later.root);
}

const sameTree = (a, b) => a.size === b.size && a.root.equals(b.root);

module.exports = { EMPTY_ROOT, consistent, includes, rootOf, sameTree };
