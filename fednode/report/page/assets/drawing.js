// The selection, the keys, and drawing again without disturbing the reader.
"use strict";
const NARROWEST_LANE = 240;
// `shown` is the panel's description, so that an unchanged panel is left alone.
const selection = { ref: null, card: null, shown: "" };
const selectedPlace = () => graph.rowOf.get(selection.ref);
const mustStack = () => graph.data.lanes.length > Math.max(1, byId("chart").clientWidth / NARROWEST_LANE);
const remember = () => history.replaceState(null, "", source.addressOf(selection.ref));

function select(place) {
  const row = graph.data.rows[place], detail = byId("detail"), isAnother = selection.ref !== row.node.ref;
  selection.card?.removeAttribute("aria-current");
  selection.card?.setAttribute("tabindex", -1);
  Object.assign(selection, { ref: row.node.ref, card: graph.cards[place] });
  selection.card.setAttribute("aria-current", "true");
  selection.card.tabIndex = 0;
  const parts = describe(row), shown = JSON.stringify(parts), top = detail.scrollTop;
  if (shown !== selection.shown) detail.replaceChildren(...parts.map(build));
  selection.shown = shown;
  detail.scrollTop = isAnother ? 0 : top;
  for (const lit of byId("rows").querySelectorAll(".lit")) lit.remove();
  drawLines(graph.data.edges.filter(([parent, child]) => parent === place || child === place), "lit");
  if (found.places.includes(place)) [selection.card, detail].forEach(markWords);
  tellMatches();
  source.selected?.(row);
}

// The reader's own choice. On a narrow screen, `opens` brings up the details.
function choose(place, { opens = true, takesFocus = true } = {}) {
  select(place);
  if (opens) byId("panes").classList.add("open");
  if (takesFocus) selection.card.focus({ preventScroll: true });
  selection.card.scrollIntoView({ block: "nearest" });
  remember();
}

// Returns what puts back the focus, and the place on screen of the first card in view.
function holdStill() {
  const focused = document.activeElement, was = (root) => byId(root).contains(focused);
  const [inRows, inFilters, inDetail] = ["rows", "filters", "detail"].map(was);
  const anchor = graph.cards.find((one) => one.getBoundingClientRect().bottom > 0);
  const top = anchor?.getBoundingClientRect().top;
  return () => {
    const again = scrollY > 0 && graph.cards[graph.rowOf.get(anchor?.dataset.card)];
    if (again) scrollBy(0, again.getBoundingClientRect().top - top);
    const filter = inFilters && [...byId("filters").children].find((one) => one.value === focused.value);
    const heir = (inRows && selection.card) || (inDetail && byId("detail")) || filter;
    if (heir && !focused.isConnected) heir.focus({ preventScroll: true });
  };
}

function show(data) {
  const restore = holdStill(), { rows } = data;
  Object.assign(graph, { data, nodes: new Map(), rowOf: new Map() });
  rows.forEach((row, place) => members(row).forEach((node) => {
    graph.nodes.set(node.ref, node);
    graph.rowOf.set(node.ref, place);
  }));
  for (const row of rows) Object.assign(row, { marks: marks(row), children: [], faceWords: null, allWords: null });
  for (const [parent, child] of data.edges) rows[parent].children.push(child);
  const folded = graph.nodes.size - rows.length;
  byId("folded").textContent = folded ? `An outcome lies on its step's card, so ${number(graph.nodes.size)} nodes make ${counted(rows.length, "card")}.` : "";
  byId("explorer").hidden = false;
  graph.stacked = mustStack();
  drawCards();
  drawFilters();
  findMatches();
  const notable = rows.findIndex((row) => row.node.waiting);
  select(selectedPlace() ?? (notable < 0 ? Math.max(0, rows.findIndex((row) => row.node.kind === "refusal")) : notable));
  restore();
}

function closeDetails() {
  byId("panes").classList.remove("open");
  choose(selectedPlace(), { opens: false });
}

function moveBy(event) {
  const now = selectedPlace(), last = graph.cards.length - 1;
  const next = {
    ArrowDown: now + 1, ArrowUp: now - 1, Home: 0, End: last, PageDown: now + 10, PageUp: now - 10,
    ArrowLeft: graph.data.edges.find((edge) => edge[1] === now)?.[0] ?? now,
    ArrowRight: graph.data.rows[now].children[0] ?? now,
  }[event.key];
  if (next === undefined || event.altKey || event.metaKey) return;
  event.preventDefault();
  choose(Math.max(0, Math.min(next, last)));
}

function listen() {
  listenToSearch();
  byId("rows").addEventListener("keydown", moveBy);
  byId("close").addEventListener("click", closeDetails);
  document.addEventListener("click", (event) => {
    const target = event.target.closest("[data-card]");
    if (!target || (target.href && (event.ctrlKey || event.metaKey || event.shiftKey))) return;
    event.preventDefault();
    choose(graph.rowOf.get(target.dataset.card));
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "/" && !event.target.matches("input, textarea")) {
      event.preventDefault();
      byId("search").select();
    } else if (event.key === "Escape" && byId("panes").contains(event.target)) closeDetails();
  });
}

// On a narrow screen the tools have no box, and only the finder stays in view.
function fit() {
  byId("explorer").style.setProperty("--tools", `${byId("tools").offsetHeight || byId("finder").offsetHeight}px`);
  if (mustStack() !== graph.stacked) show(graph.data);
}

function start(data) {
  selection.ref = source.addressed();
  const asked = selection.ref;
  show(data);
  listen();
  fit();
  const observer = new ResizeObserver(() => requestAnimationFrame(fit));
  for (const id of ["explorer", "tools"]) observer.observe(byId(id));
  if (!graph.rowOf.has(asked)) return;
  history.scrollRestoration = "manual";
  choose(graph.rowOf.get(asked));
}
