// Search and the filters. Search reads the very words that a card and its details show.
"use strict";
const FILTERS = ["waiting", "not re-run", "caveat", "refused", "approval", "denied", "failed", "unknown", "observed", "withheld", "erased", "cut edge", "parent missing"];
const MOST_MARKED_CARDS = 500;
// `passages` are matches outside the graph, which count when no card matches.
const found = { filter: null, patterns: [], places: [], passages: [], passage: -1, marked: [] };

function patternFor(word) {
  const bare = word.replace(/^["“‘'(]+(?=.)|(?<=.)["”’'),.;:…]+$/g, "") || word;
  let pattern = bare.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/['’]/g, "['’]").replace(/["“”]/g, '["“”]')
    // A number is the same with its commas or without.
    .replace(/(?<=\d),?(?=\d)/g, (comma) => (comma ? ",?" : "(?:,(?=\\d{3}))?"));
  if (/#[\d,]+$/.test(bare)) pattern += "(?!\\d)";
  // A few digits turn up by chance in any hash, so there they count only at its start.
  if (/^[\da-f,]{1,5}$/i.test(bare)) pattern = `(?<=:)${pattern}|(?<![\\da-f]{28})${pattern}(?![\\da-f]{28})`;
  return new RegExp(pattern, "iu");
}

const holdsAll = (words) => found.patterns.every((pattern) => pattern.test(words));
const faceWords = (row) => (row.faceWords ??= `${label(row.node)}\n${wordsOf(face(row))}`);
const allWords = (row) => (row.allWords ??= [faceWords(row), ...describe(row).map(wordsOf)].join("\n"));

function unmark(root) {
  for (const mark of root.querySelectorAll("mark")) mark.replaceWith(...mark.childNodes);
  root.normalize();
}

function markWords(root) {
  if (!found.patterns.length || root.querySelector("mark")) return;
  const any = new RegExp(found.patterns.map((one) => one.source).join("|"), "giu");
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), texts = [];
  while (walker.nextNode()) texts.push(walker.currentNode);
  for (const words of texts) {
    for (const match of [...words.data.matchAll(any)].reverse()) {
      const word = words.splitText(match.index), mark = document.createElement("mark");
      word.splitText(match[0].length);
      word.replaceWith(mark);
      mark.append(word);
    }
  }
  found.marked.push(root);
}

// Finds and marks, and moves nothing.
function findMatches() {
  const { rows } = graph.data, { filter } = found;
  for (const root of found.marked.splice(0)) unmark(root);
  found.patterns = byId("search").value.split(/\s+/).filter(Boolean).map(patternFor);
  const isSearch = found.patterns.length > 0;
  found.places = [];
  rows.forEach((row, place) => {
    const hit = (!filter || row.marks.some(([name]) => name === filter)) &&
      (!isSearch || holdsAll(faceWords(row)) || holdsAll(allWords(row)));
    if (hit && (isSearch || filter)) found.places.push(place);
    graph.cards[place].classList.toggle("dim", !hit);
  });
  const passages = [...document.querySelectorAll(source.passages)]
    .filter((one) => isSearch && !one.querySelector("li") && holdsAll(one.textContent));
  found.passages = found.places.length || filter ? [] : passages;
  found.passage = -1;
  const cards = found.places.slice(0, MOST_MARKED_CARDS).map((place) => graph.cards[place]);
  const detail = found.places.includes(selectedPlace()) ? [byId("detail")] : [];
  for (const root of [...cards, ...passages, ...detail]) markWords(root);
  for (const button of byId("filters").children) button.setAttribute("aria-pressed", button.value === filter);
  tellMatches();
}

function tellMatches() {
  const total = found.places.length || found.passages.length;
  const at = found.places.length ? found.places.indexOf(selectedPlace()) : found.passage;
  let words = counted(graph.cards.length, "card");
  if (at >= 0) words = `${number(at + 1)} of ${number(total)}`;
  else if (total) words = total === 1 ? "1 match" : `${number(total)} matches`;
  else if (found.patterns.length || found.filter) words = "No match";
  if (byId("matches").textContent !== words) byId("matches").textContent = words;
  byId("previous").disabled = byId("next").disabled = !total;
}

function search() {
  findMatches();
  const named = found.places.find((place) => holdsAll(label(graph.data.rows[place].node)));
  if (found.places.length) showMatch(named ?? found.places[0]);
}

function unfold(inner) {
  for (let outer = inner; (outer = outer.parentElement.closest("details"));) outer.open = true;
}

function showMatch(place) {
  const isOnFace = holdsAll(faceWords(graph.data.rows[place]));
  choose(place, { opens: !isOnFace, takesFocus: false });
  const marked = [...byId("detail").querySelectorAll("mark")];
  const mark = marked.find((one) => !one.closest("h3, [data-card]"));
  if (isOnFace || !mark) return;
  unfold(mark);
  for (const box of [mark.closest("pre.long"), byId("detail")].filter(Boolean)) {
    box.scrollTop += mark.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 3;
  }
  mark.scrollIntoView({ block: "nearest" });
}

function stepMatch(step) {
  const { places, passages } = found, now = selectedPlace();
  if (places.length) {
    showMatch(step > 0 ? places.find((one) => one > now) ?? places[0] : places.findLast((one) => one < now) ?? places.at(-1));
  } else if (passages.length) {
    found.passage = (Math.max(found.passage, -Math.max(step, 0)) + step + passages.length) % passages.length;
    unfold(passages[found.passage]);
    passages[found.passage].scrollIntoView({ block: "center" });
    tellMatches();
  }
}

function drawFilters() {
  const buttons = FILTERS.flatMap((name) => {
    const total = graph.data.rows.filter((row) => row.marks.some((mark) => mark[0] === name)).length;
    const button = having({ type: "button", value: name }, el("button", "", `${name} `, el("b", "", number(total))));
    return total || name === found.filter ? [build(button)] : [];
  });
  byId("filters").replaceChildren(...buttons);
}

function listenToSearch() {
  byId("search").addEventListener("input", search);
  byId("search").addEventListener("keydown", (event) => {
    if (event.key === "Enter") stepMatch(event.shiftKey ? -1 : 1);
    else if (event.key === "ArrowDown") {
      event.preventDefault();
      choose(selectedPlace());
    }
  });
  byId("previous").addEventListener("click", () => stepMatch(-1));
  byId("next").addEventListener("click", () => stepMatch(1));
  byId("filters").addEventListener("click", (event) => {
    const name = event.target.closest("button")?.value;
    if (!name) return;
    found.filter = found.filter === name ? null : name;
    search();
  });
}
