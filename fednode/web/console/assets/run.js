// A run in the console: what the peer's own word adds to the drawing, and keeping it up to date.
"use strict";
let run = JSON.parse(byId("data").textContent);
// Large fields, fetched when their card is selected. They are dropped after an erasure.
const fetched = new Map();
// That of another company's message may be recorded in another run, and shows in its closed fields.
const keyOf = (node) => `${node.ref} ${run.erasures} ${node.erased.length + node.withheld.length}`;
const address = (page, query) => `${page}?${new URLSearchParams(query)}`;
const linkTo = (href, words, className) => having({ href }, el("a", className, words));
const size = (bytes) => (bytes < 1e6 ? `${number(Math.ceil(bytes / 1e3))} kB` : `${number(Math.round(bytes / 1e5) / 10)} MB`);
const isInRun = (ref) => graph.nodes.has(ref) || run.elsewhere[ref]?.lineage === run.lineage;
const isApprovable = (node) => node.kind === "refusal" && node.record.approvable && !node.foreign;

const source = {
  noOutcome: "None is recorded yet. The step may still be running, or its program may have stopped.",
  passages: "h1, #about :is(p, nav), #legend",
  addressOf: (node) => address("run", { lineage: run.lineage, from: run.from, node }),
  addressed: () => new URLSearchParams(location.search).get("node"),
  whole: (field, node) => node && linkTo(address("run-field", { ref: node.ref, name: field.name }), "Download all of it"),
  ruling: () => [],
  last: ({ node }) => part("Ref", text(node.ref, "name")),
  notDrawn(ref) {
    const node = run.elsewhere[ref];
    if (ref === "unreadable") return el("span", "muted", "something outside what you may see");
    if (ref === "not-looked-up") return el("span", "muted", "something outside this part of the run");
    if (!node) return el("span", "muted", "a step in the log of ", text(companyOf(ref)));
    const name = text(label({ ...node, ref }));
    if (node.index === null) return name;
    if (node.kind === "policy") return el("span", "", name, " (", linkTo("policy", "see the policies"), ")");
    const where = node.lineage === run.lineage ? ", in another part of this run" : [", in the run ", text(node.lineage)];
    return el("span", "", node.kind === "outcome" && "the outcome ", linkTo(address("run", { lineage: node.lineage, node: ref }), name), where);
  },
  links: ({ node }) => [
    ["also rests on", node.more_parents ? `${number(node.more_parents)} more, too many to list` : null],
    ["its work", node.delegated_run && linkTo(address("run", { lineage: node.delegated_run }), "the delegated run")],
  ],
  marks(row) {
    const { node } = row, unsent = members(row).reduce((sum, one) => sum + one.unsent_bytes, 0);
    return [
      node.waiting && ["waiting", "warn", "… waiting"],
      !node.foreign && !node.parents.every(isInRun) && ["", "quiet", "↖ from outside this run"],
      unsent > 0 && ["", "quiet", `${size(unsent)} of fields`],
    ].filter(Boolean);
  },
  warnings: ({ node }) => isApprovable(node) && el("p", "", linkTo(address("step", { ref: node.ref }),
    node.waiting ? "Open the waiting step" : "See what became of it", node.waiting ? "button primary" : "button")),
  unsent: (node) => el("p", "muted", fetched.get(keyOf(node)) === false
    ? `These ${size(node.unsent_bytes)} could not be loaded. Reload the page to try again.` : `Loading ${size(node.unsent_bytes)}…`),
  selected(row) {
    for (const node of members(row)) if (node.unsent_bytes && !fetched.has(keyOf(node))) fetchFields(node);
  },
};

async function fetchFields(node) {
  const key = keyOf(node);
  fetched.set(key, null);
  const answer = await fetch(address("run-fields", { ref: node.ref })).catch(() => null);
  fetched.set(key, Boolean(answer?.ok) && await answer.json().catch(() => false));
  redraw();
}

function redraw() {
  for (const node of run.rows.flatMap(members)) {
    const given = fetched.get(keyOf(node));
    if (given) Object.assign(node, given, { unsent_bytes: 0 });
  }
  if (graph.data) show(run);
  else if (run.rows.length) start(run);
}

byId("data").addEventListener("live:update", (event) => {
  event.preventDefault();
  const { erasures } = run;
  run = JSON.parse(event.detail.textContent);
  if (run.erasures !== erasures) fetched.clear();
  redraw();
});

// The address fixes where the window starts, so that new steps push none out of it.
const here = new URL(location);
here.searchParams.set("from", run.from);
history.replaceState(null, "", here);
redraw();
