// The auditor's page: what verifying a bundle adds to the drawing.
"use strict";
const bundle = JSON.parse(byId("data").textContent);
const LEDGER_ROWS = 500;
const short = (ref) => ref.replace(/(:[0-9a-f]{12})[0-9a-f]{52,}$/, "$1…");
const caveats = (row) => [...new Set(members(row).flatMap((node) => node.caveats))].map((at) => bundle.caveats[at]);

function judging(node) {
  const { policy } = node.decision, tables = graph.nodes.get(policy)?.tables ?? [], places = new Map(node.judging);
  if (!tables.length) return policy && el("p", "note", "No rule of that policy is shown in this file.");
  const others = tables.filter((_, place) => !places.has(place)), closed = others.filter((one) => one.withheld).length;
  const rest = places.size ? `${number(others.length)} other rule${others.length === 1 ? "" : "s"} did not apply.` : "None of its rules applied to this step.";
  return [node.judging.map(([place, applied]) => table(tables[place], applied)),
    others.length > 0 && el("p", "muted", rest, closed > 0 && ` The text of ${number(closed)} is withheld.`)];
}

function proof(node) {
  const reaching = bundle.heads.filter((head) => node.ref.startsWith(`${head.partition}@`) && head.size > node.index);
  const anchors = reaching.filter((head) => head.anchor && head.cosigned.length >= head.quorum);
  const heads = anchors.length ? anchors : reaching;
  return [facts([["ref", text(node.ref, "name")], ["log index", number(node.index)]]),
    heads.length > 1 && el("p", "muted", "Each of these heads reaches that index. The node is proven under at least one."),
    ...heads.map((head) => facts([
      [head.anchor ? "anchor" : "head", `${head.origin} at size ${number(head.size)}`],
      ["root", text(head.root, "name")],
      ["cosigners", head.cosigned.length ? head.cosigned.map(([who, when]) => `${who}, ${when}`) : "nobody"],
      ["quorum", `${head.cosigned.length} signed, ${head.quorum} needed`]]))];
}

const source = {
  noOutcome: "Unknown. The bundle holds none, which does not mean that the step never ran.",
  passages: "header p, h1, #why li, .summary :is(h2, li), #legend, footer > *",
  addressOf: (ref) => `#node=${ref}`,
  addressed: () => new URLSearchParams(location.hash.slice(1)).get("node"),
  notDrawn: (ref) => el("span", "", text(short(ref), "name"), " ", el("b", "", "not in the bundle")),
  whole: () => "The bundle holds it all.",
  links: () => [],
  marks(row) {
    const { node } = row, open = caveats(row).length;
    return [
      node.decision && !node.rechecked && ["not re-run", "warn", "! decision not re-run"],
      open > 0 && ["caveat", "warn", `△ ${counted(open, "caveat")}`],
      isCut(node) && ["cut edge", "warn", "✂ cut edge"],
    ].filter(Boolean);
  },
  warnings(row) {
    const notes = caveats(row).map(([code, message]) => el("p", "note", text(message), el("code", "", code)));
    return notes.length > 0 && part("Not proven of this node", notes);
  },
  ruling(node) {
    const sums = node.sums.map((line) => el("p", "", text(line)));
    if (!node.decision) return sums;
    const rerun = node.rechecked ? "This decision was re-run, with the same result." : el("b", "", "This decision was not re-run.");
    return [sums, el("p", "", rerun), judging(node)];
  },
  last: ({ node, folded }) =>
    part("Proof", proof(node), folded && facts([["outcome", text(folded.ref, "name")], ["its index", number(folded.index)]])),
};

// Paper has no clicks, so every node's details follow the graph.
function fillLedger() {
  const rest = bundle.rows.length - LEDGER_ROWS;
  byId("ledger").replaceChildren(build(el("div", "drawing", el("h2", "", "The nodes"),
    rest > 0 && el("p", "note", `Details are printed for the first ${LEDGER_ROWS} rows, and not for ${number(rest)} more.`),
    bundle.rows.slice(0, LEDGER_ROWS).map((row) => el("article", "", describe(row))))));
}

addEventListener("beforeprint", () => {
  for (const list of document.querySelectorAll("#why details, .summary details")) list.open = true;
  if (bundle) fillLedger();
});

if (bundle) {
  byId("not-drawn").textContent = bundle.not_drawn;
  start(bundle);
  for (const code of document.querySelectorAll("[data-ref]")) {
    if (graph.nodes.has(code.dataset.ref)) code.replaceWith(build(link(code.dataset.ref)));
  }
  // A link to the page's foot must not cost the selection.
  addEventListener("hashchange", () => {
    const place = graph.rowOf.get(source.addressed());
    if (place === undefined) remember();
    else choose(place);
  });
}
