// "Fork proofs" in docs/formats/bundle.md, and "Rules for a fork proof" in manifest.md.
const { Refused, need, refusedAs } = require("./bytes");
const { parseHead, signedBy } = require("./note");
const { consistent, sameTree } = require("./tree");

/** The head, with the places of its signers among its log's keys, oldest first. */
function signedHead(note, manifest) {
  const head = refusedAs("bad-fork-proof", () => parseHead(note));
  const keys = new Map(manifest.terms.filter(({ origin }) => origin === head.origin).map(({ logKey }) => [logKey.text, logKey]));
  const signers = [...keys.values()].flatMap((key, place) => (signedBy(head, key, "bad-fork-proof") ? [place] : []));
  need(signers.length > 0, "untrusted-head", "no key of the manifest signed a head");
  return { ...head, signers };
}

/** Always refuses: the code says whether the proof convicts the log. */
function refuseFork({ smaller, larger, prefixRoot, hashes }, manifest) {
  const [first, second] = [smaller, larger].map((note) => signedHead(note, manifest));
  need(first.origin === second.origin, "bad-fork-proof", "the heads are of two logs");
  if (!first.signers.some((place) => second.signers.includes(place))) {
    const earlier = first.signers.at(-1) < second.signers.at(-1) ? first : second;
    need(refusedAs("untrusted-head", () => manifest.judge(earlier)), "untrusted-head", "nothing stands behind the earlier key's head");
  }
  const prefix = { size: first.size, root: prefixRoot.length ? prefixRoot : second.root };
  const holds = consistent(prefix, second, hashes) && !sameTree(prefix, first);
  throw new Refused(holds ? "fork" : "bad-fork-proof", `a fork proof against ${first.origin}`);
}

module.exports = { refuseFork };
