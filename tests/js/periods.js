// "Periods" in docs/formats/bundle.md: within one log, a run only grows.
const { need } = require("./bytes");
const { isUnder } = require("./names");
const { sameTree } = require("./tree");

function closes(opening, { head, later, prefixes, proofs }) {
  return head.origin === opening.head.origin && (head.size > opening.head.size || !later.length) &&
    [head, ...prefixes].some((tree) => sameTree(tree, opening.head)) &&
    opening.proofs.every(({ lineage }) => proofs.some((proof) => isUnder(lineage, proof.lineage)));
}

/** Each period, as the sections that open and close it. */
function periodsOf(sections) {
  const listing = sections.filter(({ proofs, witnessed }) => proofs.length && witnessed);
  const openings = listing.filter(({ later, nodes }) => later.length && !nodes.length);
  return openings.flatMap((opening) => listing.filter((section) => closes(opening, section)).map((closing) => [opening, closing]));
}

function checkGrowth(sections) {
  const runsOf = ({ proofs }) => proofs.flatMap(({ runs }) => runs);
  for (const [opening, closing] of periodsOf(sections)) {
    const listed = new Map(runsOf(closing).map((run) => [run.lineage, run]));
    for (const { lineage, count, root } of runsOf(opening)) {
      const now = listed.get(lineage);
      need(now?.count > count || (now?.count === count && now.root.equals(root)), "false-census", `a later census drops nodes of ${lineage}`);
    }
  }
}

module.exports = { checkGrowth, periodsOf };
