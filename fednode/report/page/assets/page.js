// Draws the graph. The bundle's text enters the document only as text nodes.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
// A row's height is in pixels. Widths are shares of a lane, so the drawing stretches to fit.
const ROW = 66, CARD = 52, BAND = 4, LANE = 400, LEFT = 40, RIGHT = 388, LEDGER_ROWS = 500;
const AWAITS_OUTCOME = ["prompt", "tool", "delegation"];
const FILTERS = ["not re-run", "caveat", "refused", "approval", "denied", "failed", "unknown", "observed", "withheld", "erased", "cut edge", "parent missing"];
// A span's fields that say little of what it did.
const SPAN_DETAILS = ["span", "other_attributes", "span_events"];
const nodes = new Map(), rowOf = new Map(), cards = [];
let selected = 0, filter = null, matches = [], haystacks = null;

function el(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children.flat(2)) if (child) made.append(child);
  return made;
}
const text = (value, className) => el("bdi", className, String(value));
const number = (value) => value.toLocaleString("en");
const short = (ref) => ref.replace(/(:[0-9a-f]{12})[0-9a-f]{52,}$/, "$1…");
const members = (row) => (row.folded ? [row.node, row.folded] : [row.node]);
const kindOf = (node) => (node.kind === "refusal" ? node.record.kind : node.kind).replace("_", " ");
const isSpan = (node) => node.observed && node.fields.some((one) => one.name === "span");
const caveats = (row) => [...new Set(members(row).flatMap((node) => node.caveats))].map((at) => data.caveats[at]);
const nests = ([, child]) => Boolean(data.rows[child].node.nested_in);
const caption = (node) => text(`${kindOf(node) === node.name ? "" : kindOf(node)} #${node.index}`, "kind");

// Each mark is a filter's name, a tone and words: colour never carries a meaning alone.
function marks(row) {
  const { node } = row, all = members(row), found = [];
  if (node.observed) found.push(["observed", "warn", "◌ observed, not admitted"]);
  else if (row.folded?.observed) found.push(["observed", "warn", "◌ outcome observed"]);
  if (node.kind === "refusal") found.push(["refused", "bad", "✕ refused"]);
  if (node.kind === "approval") found.push(["approval", "accent", "★ approval"]);
  if (node.kind === "denial" || node.denial) found.push(["denied", "bad", "✕ denied"]);
  if (node.kind === "divergence") found.push(["", "warn", "! diverged"]);
  const status = node.outcome?.status ?? node.record.status;
  if (["ok", "done"].includes(status)) found.push(["", "good", `✓ ${status}`]);
  else if (status) found.push(["failed", "warn", `! ${node.outcome ? "outcome: " : ""}${status}`]);
  else if (AWAITS_OUTCOME.includes(node.kind)) found.push(["unknown", "warn", "? outcome unknown"]);
  if (node.decision && !node.rechecked) found.push(["not re-run", "warn", "! decision not re-run"]);
  const open = caveats(row).length;
  if (open) found.push(["caveat", "warn", `△ ${open} caveat${open === 1 ? "" : "s"}`]);
  if (node.parents.some((ref) => !nodes.has(ref))) found.push(["cut edge", "warn", "✂ cut edge"]);
  if (node.parent_span_missing) found.push(["parent missing", "warn", "? parent span missing"]);
  if (node.kind === "zone_transition") {
    found.push(["", "zone", `zone ${node.record.source} → ${node.record.destination}`]);
  } else if (node.zone !== "default") found.push(["", "zone", `zone ${node.zone}`]);
  const withheld = all.flatMap((one) => one.withheld).length;
  const erased = all.flatMap((one) => one.erased).length;
  if (node.kind !== "policy" && all.some((one) => one.sealed)) found.push(["withheld", "quiet", "▨ fields withheld"]);
  else if (withheld) found.push(["withheld", "quiet", `▨ ${withheld} withheld`]);
  if (erased) found.push(["erased", "quiet", `⌫ ${erased} erased`]);
  return found;
}
const chips = (list) => list.map(([, tone, words]) => text(words, `chip ${tone}`));

function spanGist({ node, folded }) {
  const first = (one, names) => names.map((name) => one?.fields.find((field) => field.name === name)).find(Boolean);
  const asked = first(node, ["model", "input", "messages"]);
  const got = first(folded, ["error", "messages", "documents", "output"]);
  const said = (field, most) => field &&
    `${field.name}: ${field.text.slice(0, most)}${field.text.length > most ? "…" : ""}`;
  return [said(asked, got ? 40 : 120), said(got, 120)].filter(Boolean).join(" → ");
}

function gist(row) {
  const { node } = row;
  if (isSpan(node)) return spanGist(row);
  if (node.kind === "refusal") return node.record.failures.map((one) => one.rule).join(", ");
  if (node.kind === "delegation") return `to ${node.record.to}`;
  if (node.kind === "approval" || node.kind === "denial") return `by ${node.actor}`;
  if (node.kind === "policy") return node.gist;
  if (!node.fields.length) return node.actor;
  return node.fields.slice(0, 3).map((one) => `${one.name}: ${one.text.slice(0, 60)}`).join(", ");
}

function card(row, place) {
  const { node } = row, [first, ...rest] = chips(row.marks);
  // Where they crowd, the marks push the gist out and then shorten, so that none goes unseen.
  const made = el("button", `card ${node.kind}`,
    el("span", "line", text(node.name, "title"), caption(node), first),
    el("span", "line", text(gist(row), "gist"), rest));
  made.title = [node.time, ...row.marks.map((mark) => mark[2])].join("\n");
  made.classList.toggle("cut", row.marks.some(([name]) => name === "cut edge"));
  made.classList.toggle("observed", Boolean(node.observed));
  made.tabIndex = -1;
  made.style.top = `${(place % BAND) * ROW + ROW - CARD}px`;
  made.style.left = `${((row.lane * LANE + LEFT) / (data.lanes.length * LANE)) * 100}%`;
  made.style.width = `${((RIGHT - LEFT) / (data.lanes.length * LANE)) * 100}%`;
  made.addEventListener("click", () => select(place));
  return made;
}

function route([parent, child, track]) {
  const from = data.rows[parent].lane * LANE, to = data.rows[child].lane * LANE;
  const top = child * ROW + ROW - CARD, bottom = (parent + 1) * ROW;
  const x = to + (track ? LEFT - 4 - track * 8 : LEFT + (from === to ? 22 : 44));
  if (!track && from === to) return { x, d: `M${x} ${bottom}V${top}` };
  const start = from + (from < to ? RIGHT : LEFT), y = bottom - CARD / 2 + 6;
  const turn = `M${start} ${y}H${x + (start > x ? 8 : -8)}Q${x} ${y} ${x} ${y + 8}`;
  const end = top + CARD / 2 - 6;
  return { x, d: turn + (track ? `V${end - 8}Q${x} ${end} ${x + 8} ${end}H${to + LEFT}` : `V${top}`) };
}

// `lines` holds two sets of paths: of dependence, and of nesting.
const noLines = () => [new Set(), new Set()];

function svg(lines, top, height) {
  const make = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const picture = make("svg");
  picture.setAttribute("viewBox", `0 ${top} ${data.lanes.length * LANE} ${height}`);
  picture.setAttribute("preserveAspectRatio", "none");
  picture.setAttribute("aria-hidden", "true");
  lines.forEach((parts, nesting) => {
    if (nesting && !parts.size) return;
    const path = make("path");
    path.setAttribute("d", [...parts].join(""));
    if (nesting) path.classList.add("nesting");
    picture.append(path);
  });
  return picture;
}

// A band is a few rows with their slice of the edges. The browser skips those out of view, and
// breaks printed pages between them.
function draw() {
  const paths = Array.from({ length: Math.ceil(data.rows.length / BAND) }, noLines);
  for (const edge of data.edges) {
    const { x, d } = route(edge), first = Math.floor(edge[0] / BAND), last = Math.floor(edge[1] / BAND);
    const sort = Number(nests(edge));
    paths[first][sort].add(d);
    paths[last][sort].add(d);
    const through = `M${x} 0V${data.rows.length * ROW}`;
    for (let band = first + 1; band < last; band++) paths[band][sort].add(through);
  }
  paths.forEach((path, band) => {
    const rows = data.rows.slice(band * BAND, (band + 1) * BAND);
    const made = rows.map((row, place) => card(row, band * BAND + place));
    const holder = el("div", "band", svg(path, band * BAND * ROW, rows.length * ROW), made);
    holder.style.height = `${rows.length * ROW}px`;
    cards.push(...made);
    byId("rows").append(holder);
  });
  byId("nesting").hidden = !data.edges.some(nests);
  byId("lanes").append(...data.lanes.map((lane) => el("div", "", text(lane))));
  byId("chart").style.setProperty("--lanes", data.lanes.length);
  byId("scroller").classList.toggle("wide", data.lanes.length > 2);
}

function link(ref) {
  const node = nodes.get(ref);
  if (!node) return el("span", "", text(short(ref), "name"), " ", el("b", "", "not in the bundle"));
  const made = el("button", "link", text(`${node.name} #${node.index}`));
  made.title = `${node.kind} ${ref}`;
  made.addEventListener("click", () => select(rowOf.get(ref), true));
  return made;
}

function facts(pairs) {
  const known = pairs.filter(([, value]) => value !== null && value !== undefined && value.length !== 0);
  const cell = (value) => (typeof value === "object" ? value : text(value));
  return el("dl", "", known.map(([name, value]) =>
    [el("dt", "", text(name)), el("dd", "", [value].flat().map((one) => el("div", "", cell(one))))]));
}

function value(field) {
  const cut = field.cut && el("p", "note", `Cut in this page: the first ${number(field.cut[0])} of ` +
    `${number(field.cut[1])} characters. The bundle holds it all, and search reads only this part.`);
  const shown = el("pre", field.type === "JSON" ? "json" : "", field.text || " ");
  shown.title = field.type;
  return el("div", "", cut, shown, ["base64", "repr"].includes(field.type) && el("small", "", field.type));
}

const isDetail = (node, field) => isSpan(node) && SPAN_DETAILS.includes(field.name);
const spanDetails = (node) => node.fields.filter((field) => isDetail(node, field))
  .map((field) => el("div", "", text(node.kind === "outcome" ? `${field.name}, at its end` : field.name, "muted"), value(field)));

function fields(node) {
  if (node.sealed) return el("p", "", chips([["", "quiet", "▨ withheld"]]), " Only the header was disclosed.");
  const pairs = [
    ...node.fields.filter((field) => !isDetail(node, field)).map((field) => [field.name, value(field)]),
    ...node.withheld.map((name) => [name, text("▨ withheld", "chip quiet")]),
    ...node.erased.map((name) => [name, text("⌫ erased", "chip quiet")]),
  ];
  return pairs.length ? facts(pairs) : el("p", "muted", isSpan(node) ? "None but the span's details, below." : "No fields.");
}

function table({ title, withheld, terms }, applied) {
  return el("div", "table", el("b", "", text(title)), applied === "unknown" && " may have applied",
    withheld && [" ", text("▨ text withheld", "chip quiet")], facts(terms.map((term) => [term.name, value(term)])));
}

function policyText(node) {
  const source = node.fields.find((field) => field.name === "source");
  return [node.tables.length ? node.tables.map((one) => table(one)) : el("p", "", `Here, ${node.gist}.`),
    source ? el("details", "", el("summary", "", "The policy's file, as it was typed"), value(source))
      : node.tables.length > 0 && el("p", "muted", "These rules are what judges a step. The file that they were typed in, with its comments, stays with its owner.")];
}

function judging(node) {
  const { policy } = node.decision, tables = nodes.get(policy)?.tables ?? [], places = new Map(node.judging);
  if (!tables.length) return policy && el("p", "note", "No rule of that policy is shown in this file.");
  const others = tables.filter((_, place) => !places.has(place)), closed = others.filter((one) => one.withheld).length;
  const rest = places.size ? `${number(others.length)} other rule${others.length === 1 ? "" : "s"} did not apply.` : "None of its rules applied to this step.";
  return [node.judging.map(([place, applied]) => table(tables[place], applied)),
    others.length > 0 && el("p", "muted", rest, closed > 0 && ` The text of ${number(closed)} is withheld.`)];
}

function ruling(node) {
  if (node.observed) return [el("p", "note", "Imported after the fact. It was not admitted: no gate could have stopped it.")];
  const sums = node.sums.map((line) => el("p", "", text(line)));
  if (!node.decision) return sums;
  const { policy, cites, warnings, engines } = node.decision;
  const said = node.kind === "refusal"
    ? node.record.failures.map((one) => el("p", "reason", el("b", "", "Refused by ", text(one.rule)),
      el("br"), text(one.reason), one.cause && text(` (${one.cause})`)))
    : el("p", "", policy ? "Admitted under the policy that it cites." : "Admitted by the built-in checks. It cites no policy.");
  return [said, ...sums, el("p", "", node.rechecked ? "This decision was re-run, with the same result." : el("b", "", "This decision was not re-run.")),
    ...[judging(node)].flat(),
    facts([["policy", policy && link(policy)], ["warnings", warnings], ["engines", engines],
      ...cites.map((cite) => [`${cite.role} ${cite.name}`, cite.ref ? link(cite.ref) : "none"])])];
}

function approval(node, [refusal, given, retries]) {
  const named = (ref, ...words) => el("span", "", ref === node.ref ? "this node" : link(ref), ...words);
  const { actor, time } = nodes.get(given), rules = nodes.get(refusal).record.failures.map((one) => one.rule);
  const retried = retries.map((ref) => named(ref, nodes.get(ref).kind === "refusal" ? ", refused" : ", admitted"));
  return facts([["refusal", named(refusal, ", under ", text(rules.join(", ")))],
    ["approval", named(given, ", given by ", el("b", "", text(actor)), ` at ${time}`)],
    ["retry", retries.length ? retried : "none is shown"]]);
}

function denial(ref) {
  const { actor, time, fields: given } = nodes.get(ref);
  return facts([["denial", el("span", "", link(ref), ", by ", el("b", "", text(actor)), ` at ${time}`)],
    ...given.map((one) => [one.name, value(one)])]);
}

function proof(node) {
  const reaching = data.heads.filter((head) => node.ref.startsWith(`${head.partition}@`) && head.size > node.index);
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

function describe(row) {
  const { node, folded } = row, rule = ruling(node);
  const part = (title, ...body) => el("section", "", el("h4", "", title), body);
  const record = Object.entries(node.kind === "refusal" ? node.record.record : node.record);
  const notes = caveats(row).map(([code, message]) => el("p", "note", text(message), el("code", "", code)));
  const details = members(row).flatMap(spanDetails);
  const unknown = row.marks.some(([name]) => name === "unknown");
  return [
    el("h3", "", text(node.name), " ", caption(node)),
    el("p", "marks", chips(row.marks), node.rechecked && text("decision re-run", "chip quiet")),
    node.nested_in && el("p", "muted", "Ran inside ", link(node.nested_in), ". That is nesting, not data flow."),
    notes.length > 0 && part("Not proven of this node", notes),
    node.approvals.length > 0 && part("Approval", node.approvals.map((one) => approval(node, one))),
    node.denial && part("Denial", denial(node.denial)),
    node.kind === "policy" ? part("Rules", ...policyText(node)) : part("Fields", fields(node)),
    node.types.length > 0 && part("Types", facts(node.types.map((one) => [one.name, value(one)]))),
    node.outcome && part("Outcome", folded ? fields(folded) : link(node.outcome.ref)),
    unknown && part("Outcome", el("p", "", "Unknown. The bundle holds none, which does not mean that the step never ran.")),
    rule.length > 0 && part("Decision", ...rule),
    details.length > 0 && part("The span's details", details),
    part("Proof", ...proof(node), folded && facts([["outcome", text(folded.ref, "name")], ["its index", number(folded.index)]])),
    part("Header", facts([["time", node.time], ["actor", node.actor], ["run", node.lineage], ["place in run", node.seq],
      ["zone", node.zone], ...record, [node.nested_in ? "ran inside" : "rests on", node.parents.map((ref) => link(ref))],
      ["acts under", node.under && link(node.under)], ["audience", node.audience],
      ["labels", node.envelope.labels], ["clears", node.clears], ["zones behind", node.envelope.zones]])),
  ].filter(Boolean);
}

function select(place, focus = false) {
  cards[selected].removeAttribute("aria-current");
  cards[selected].tabIndex = -1;
  selected = place;
  cards[place].setAttribute("aria-current", "true");
  cards[place].tabIndex = 0;
  byId("detail").replaceChildren(...describe(data.rows[place]));
  byId("detail").scrollTop = 0;
  const touching = data.edges.filter(([parent, child]) => parent === place || child === place);
  const lines = noLines();
  for (const edge of touching) lines[Number(nests(edge))].add(route(edge).d);
  const lit = svg(lines, 0, data.rows.length * ROW);
  byId("lit")?.remove();
  lit.id = "lit";
  byId("rows").append(lit);
  if (focus) {
    cards[place].focus({ preventScroll: true });
    reveal();
  }
}
const reveal = () => cards[selected].scrollIntoView({ block: "nearest", inline: "nearest" });

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  haystacks ??= data.rows.map((row) => [row.marks.map((mark) => mark[2]), members(row).map((node) => [
    node.ref, node.name, node.kind, node.actor, node.zone, node.lineage, node.time, node.withheld, node.erased,
    node.envelope.labels, [...node.fields, ...node.types].map((field) => [field.name, field.text]),
    (node.tables ?? []).map((one) => [one.title, ...one.terms.map((term) => term.text)]),
    (node.record.failures ?? []).map((one) => [one.rule, one.reason])])].flat(5).join("\n").toLowerCase());
  const asked = words.length > 0 || filter !== null;
  matches = [];
  data.rows.forEach((row, place) => {
    const hit = words.every((word) => haystacks[place].includes(word)) &&
      (!filter || row.marks.some(([name]) => name === filter));
    if (hit && asked) matches.push(place);
    cards[place].classList.toggle("dim", !hit);
  });
  for (const button of byId("filters").children) button.setAttribute("aria-pressed", button.value === filter);
  byId("matches").textContent = asked ? "No match" : `${number(nodes.size)} node${nodes.size === 1 ? "" : "s"}`;
  if (matches.length) showMatch(0);
}

function showMatch(place) {
  select(matches[place]);
  reveal();
  byId("matches").textContent = `${number(place + 1)} of ${number(matches.length)}`;
}

function listen() {
  byId("search").addEventListener("input", search);
  byId("search").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && matches.length) {
      const now = matches.indexOf(selected), step = event.shiftKey ? matches.length - 1 : 1;
      showMatch(now < 0 ? 0 : (now + step) % matches.length);
    } else if (event.key === "ArrowDown") {
      event.preventDefault();
      select(selected, true);
    }
  });
  byId("rows").addEventListener("keydown", (event) => {
    const next = {
      ArrowDown: selected + 1, ArrowUp: selected - 1, Home: 0, End: cards.length - 1,
      PageDown: selected + 10, PageUp: selected - 10,
      ArrowLeft: data.edges.find((edge) => edge[1] === selected)?.[0] ?? selected,
      ArrowRight: data.edges.find((edge) => edge[0] === selected)?.[1] ?? selected,
    }[event.key];
    if (next === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    select(Math.max(0, Math.min(next, cards.length - 1)), true);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "/" && event.target !== byId("search")) {
      event.preventDefault();
      byId("search").select();
    } else if (event.key === "Escape" && byId("detail").contains(event.target)) select(selected, true);
  });
  for (const name of FILTERS) {
    const total = data.rows.filter((row) => row.marks.some((mark) => mark[0] === name)).length;
    if (!total) continue;
    const button = el("button", "", `${name} `, el("b", "", number(total)));
    button.value = name;
    button.setAttribute("aria-pressed", false);
    button.addEventListener("click", () => { filter = filter === name ? null : name; search(); });
    byId("filters").append(button);
  }
}

// Paper has no clicks, so every node's details follow the graph.
function fillLedger() {
  const rest = data.rows.length - LEDGER_ROWS;
  byId("ledger").replaceChildren(el("h2", "", "The nodes"),
    rest > 0 ? el("p", "note", `Details are printed for the first ${LEDGER_ROWS} rows, and not for ${number(rest)} more.`) : "",
    ...data.rows.slice(0, LEDGER_ROWS).map((row) => el("article", "", describe(row))));
}

addEventListener("beforeprint", () => {
  for (const list of document.querySelectorAll("#why details, .summary details")) list.open = true;
  if (data) fillLedger();
});

if (data) {
  data.rows.forEach((row, place) => members(row).forEach((node) => {
    nodes.set(node.ref, node);
    rowOf.set(node.ref, place);
  }));
  for (const row of data.rows) row.marks = marks(row);
  for (const code of document.querySelectorAll("[data-ref]")) {
    if (nodes.has(code.dataset.ref)) code.replaceWith(link(code.dataset.ref));
  }
  byId("not-drawn").textContent = data.not_drawn;
  draw();
  listen();
  byId("matches").textContent = `${number(nodes.size)} node${nodes.size === 1 ? "" : "s"}`;
  select(Math.max(0, data.rows.findIndex((row) => row.node.kind === "refusal")));
  byId("explorer").hidden = false;
}
