// The cards, and the lines between them.
"use strict";
// These are shares of a row, which stretches to fit its card and the screen.
const ROW = 66, CARD = 52, LANE = 400, LEFT = 40, RIGHT = 388;
const AWAITS_OUTCOME = ["prompt", "tool", "delegation"];
// `stacked` puts every company's cards in one lane.
const graph = { data: null, nodes: new Map(), rowOf: new Map(), cards: [], stacked: false };

const members = (row) => (row.folded ? [row.node, row.folded] : [row.node]);
const companyOf = (ref) => ref.slice(0, ref.lastIndexOf("@"));
const kindOf = (node) => (node.kind === "refusal" ? node.record.kind : node.drawn_as ?? node.kind).replace("_", " ");
const isSpan = (node) => node.observed && node.fields.some((one) => one.name === "span");
const nests = ([parent, child]) => graph.data.rows[child].node.nested_in === graph.data.rows[parent].node.ref;
// A peer does not know where another company's node lies in its log.
const numbered = (words, node) => (node.index === null ? words : `${words} #${node.index}`);
const caption = (node) => text(numbered(kindOf(node) === node.name ? "" : kindOf(node), node), "kind");
const label = (node) => `${numbered(node.name || node.kind, node)} at ${companyOf(node.ref)}`;
const laneOf = (place) => (graph.stacked ? 0 : graph.data.rows[place].lane);
const laneCount = () => (graph.stacked ? 1 : graph.data.lanes.length);

// Each mark is a filter's name, a tone and words: colour never carries a meaning alone.
function marks(row) {
  const { node } = row, all = members(row), found = [];
  if (node.observed) found.push(["observed", "warn", "◌ observed afterwards"]);
  else if (row.folded?.observed) found.push(["observed", "warn", "◌ outcome observed"]);
  if (node.kind === "refusal") found.push(["refused", "bad", "✕ refused"]);
  if (node.kind === "approval") found.push(["approval", "accent", "★ approval"]);
  if (node.kind === "denial" || node.denial) found.push(["denied", "bad", "✕ denied"]);
  if (node.kind === "divergence") found.push(["", "warn", "! diverged"]);
  const status = node.outcome?.status ?? node.record.status;
  if (["ok", "done"].includes(status)) found.push(["", "good", `✓ ${status}`]);
  else if (status) found.push(["failed", "warn", `! ${node.outcome ? "outcome: " : ""}${status}`]);
  else if (AWAITS_OUTCOME.includes(node.kind)) found.push(["unknown", "warn", "? outcome unknown"]);
  found.push(...source.marks(row));
  if (node.parent_span_missing) found.push(["parent missing", "warn", "? parent span missing"]);
  if (node.read_from_messages) found.push(["", "quiet", "read from messages"]);
  if (node.kind === "zone_transition") {
    found.push(["", "zone", `zone ${node.record.source} → ${node.record.destination}`]);
  } else if (node.zone && node.zone !== "default") found.push(["", "zone", `zone ${node.zone}`]);
  const withheld = all.flatMap((one) => one.withheld).length;
  const erased = all.flatMap((one) => one.erased).length;
  if (node.kind !== "policy" && all.some((one) => one.sealed)) found.push(["withheld", "quiet", "▨ fields withheld"]);
  else if (withheld) found.push(["withheld", "quiet", `▨ ${withheld} withheld`]);
  if (erased) found.push(["erased", "quiet", `⌫ ${erased} erased`]);
  return found;
}
const chips = (list) => list.map(([, tone, words]) => text(words, `chip ${tone}`));
const isCut = (node) => node.parents.some((ref) => !graph.nodes.has(ref));
const said = (field, most) => field && `${excerpt(field.name, 40)}: ${excerpt(field.text, most)}`;

function spanGist({ node, folded }) {
  const first = (one, names) => names.map((name) => one?.fields.find((field) => field.name === name)).find(Boolean);
  const asked = first(node, ["model", "input", "messages"]);
  const got = first(folded, ["error", "messages", "documents", "output"]);
  return [said(asked, got ? 40 : 120), said(got, 120)].filter(Boolean).join(" → ");
}

function gist(row) {
  const { node } = row;
  if (isSpan(node)) return spanGist(row);
  if (node.kind === "refusal") return node.record.failures.map((one) => one.rule).join(", ");
  if (node.kind === "delegation") return `to ${node.record.to}`;
  if (node.kind === "approval" || node.kind === "denial") return `by ${node.person || node.actor}`;
  if (node.kind === "policy") return node.gist;
  if (!node.fields.length) return node.actor;
  return node.fields.slice(0, 3).map((one) => said(one, node.fields.length > 1 ? 40 : 80)).join(", ");
}

function face(row) {
  const { node } = row, [first, ...rest] = chips(row.marks);
  const company = graph.stacked && graph.data.lanes.length > 1 && text(companyOf(node.ref), "company");
  const classes = ["card", node.kind, isCut(node) && "cut", node.observed && "observed"];
  return el("button", classes.filter(Boolean).join(" "), company,
    el("span", "line", text(node.name, "title"), caption(node), first),
    el("span", "line", text(gist(row), "gist"), rest));
}

function card(row, place) {
  const about = { type: "button", tabindex: -1, title: `${label(row.node)}\n${row.node.time}`, "data-card": row.node.ref };
  const made = build(having(about, face(row))), share = (width) => `${(width / (laneCount() * LANE)) * 100}%`;
  made.style.marginLeft = share(laneOf(place) * LANE + LEFT);
  made.style.width = share(RIGHT - LEFT);
  return made;
}

// The line's parts in its parent's row and in its child's, and where it crosses the rows between.
function route([parent, child, inLanes, inOneLane]) {
  const from = laneOf(parent) * LANE, to = laneOf(child) * LANE, track = graph.stacked ? inOneLane : inLanes;
  const x = to + (track ? LEFT - 4 - track * 8 : LEFT + (from === to ? 22 : 44));
  const start = from + (from < to ? RIGHT : LEFT), y = ROW - CARD / 2 + 6, end = y - 12;
  return {
    x,
    leaves: track || from !== to ? `M${start} ${y}H${x + (start > x ? 8 : -8)}Q${x} ${y} ${x} ${y + 8}V${ROW}` : "",
    arrives: `M${x} 0` + (track ? `V${end - 8}Q${x} ${end} ${x + 8} ${end}H${to + LEFT}` : `V${end}`),
  };
}

// Each row holds its own slice of the lines, so that nothing is measured and a page may break anywhere.
function drawLines(edges, className) {
  for (const nesting of [false, true]) {
    const slices = new Map(), reached = new Map();
    const add = (place, d) => d && slices.set(place, (slices.get(place) ?? new Set()).add(d));
    for (const edge of edges.filter((one) => nests(one) === nesting).sort((one, other) => one[0] - other[0])) {
      const [parent, child] = edge, { x, leaves, arrives } = route(edge), drawnTo = reached.get(x) ?? 0;
      add(parent, leaves);
      add(child, arrives);
      for (let place = Math.max(parent + 1, drawnTo); place < child; place++) add(place, `M${x} 0V${ROW}`);
      reached.set(x, Math.max(child, drawnTo));
    }
    for (const [place, parts] of slices) graph.cards[place].before(slice(parts, className, nesting));
  }
}

function slice(parts, className, nesting) {
  const [picture, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  picture.setAttribute("class", className);
  picture.setAttribute("viewBox", `0 0 ${laneCount() * LANE} ${ROW}`);
  picture.setAttribute("preserveAspectRatio", "none");
  picture.setAttribute("aria-hidden", "true");
  path.setAttribute("d", [...parts].join(""));
  path.classList.toggle("nesting", nesting);
  picture.append(path);
  return picture;
}

function drawCards() {
  const { rows, edges, lanes } = graph.data, bands = document.createDocumentFragment();
  graph.cards = rows.map(card);
  for (const made of graph.cards) bands.appendChild(build(el("div", "band"))).append(made);
  drawLines(edges, "edge");
  byId("rows").replaceChildren(bands);
  byId("rows").classList.toggle("long", rows.length > 600);
  byId("nesting").hidden = !edges.some(nests);
  byId("lanes").replaceChildren(...lanes.map((lane) => build(el("div", "", text(lane)))));
  byId("lanes").hidden = lanes.length > laneCount();
  byId("chart").style.setProperty("--lanes", laneCount());
}
