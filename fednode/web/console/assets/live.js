// Keeps each element that has `data-live` and an id as the peer would draw it now.
// A region may take the change into its own hands, by cancelling the event `live:update`.

const PAUSE_MS = 2000;
const LONGEST_PAUSE_MS = 30000;
const PATIENCE_MS = 20000;
const FOCUSABLE = "a[href], button, input, select, textarea, summary, [tabindex]";

const status = document.getElementById("live-status");
// The address of a form's result is not a page that can be asked for again.
const isPosted = "posted" in status.dataset;
const regions = (root) => [...root.querySelectorAll("[data-live][id]")];
const drawn = new Map(regions(document).map((region) => [region.id, region.innerHTML]));
const inZone = new Intl.DateTimeFormat(undefined, {
  year: "numeric", month: "short", day: "numeric", hour: "numeric", minute: "2-digit", timeZoneName: "short",
});

let seen = { address: "", stamp: "" };
let heard = new Date();
let failures = 0;
let isPressed = false;
// A page's script has changed something since the last look began.
let isBehind = false;
let wake = () => {};

function showTimes(root) {
  for (const time of root.querySelectorAll("time[datetime]:not([title])")) {
    const when = new Date(time.dateTime);
    if (Number.isNaN(when.getTime()) || !time.textContent.endsWith("UTC")) continue;
    time.title = time.textContent;
    time.textContent = inZone.format(when);
  }
}

// Names an element by what it is and where, so that its like is found in a new drawing.
function placeOf(element) {
  const text = element.matches("details") ? element.querySelector("summary") : element;
  const what = element.id || element.name || element.getAttribute("href") || text?.textContent;
  const value = element.matches("button, [type=checkbox], [type=radio]") ? element.value : "";
  return [element.parentElement.closest("[id]").id, element.tagName, what, value].join("\n");
}

function byPlace(region, selector) {
  const found = new Map();
  for (const element of region.querySelectorAll(selector)) {
    let place = placeOf(element);
    while (found.has(place)) place += "+";
    found.set(place, element);
  }
  return found;
}

function redraw(region, fresh) {
  const selector = `details, ${FOCUSABLE}`;
  const [before, focused] = [byPlace(region, selector), document.activeElement];
  const hadFocus = region.contains(focused);
  region.replaceChildren(...fresh.childNodes);
  showTimes(region);
  let heir = region;
  for (const [place, element] of byPlace(region, selector)) {
    const old = before.get(place);
    if (!old) continue;
    if (old.matches("details")) element.open = old.open;
    // The old control itself stays, with what was typed and where the caret was.
    const isTyped = old.matches("textarea, select, input:not([type=hidden])");
    if (isTyped) element.replaceWith(old);
    if (old === focused) heir = isTyped ? old : element;
  }
  if (!hadFocus) return;
  if (heir === region && !region.hasAttribute("tabindex")) region.tabIndex = -1;
  heir.focus({ preventScroll: true });
}

// Gives false if it must wait, for a click to end or for selected text to be let go.
function update(fresh) {
  const [region, html] = [document.getElementById(fresh.id), fresh.innerHTML];
  if (!region || drawn.get(fresh.id) === html) return true;
  const event = new CustomEvent("live:update", { detail: fresh, cancelable: true, bubbles: true });
  if (region.dispatchEvent(event)) {
    const selection = getSelection();
    if (isPressed || (!selection.isCollapsed && selection.containsNode(region, true))) return false;
    redraw(region, fresh);
  }
  drawn.set(fresh.id, html);
  return true;
}

// Gives what the reader should be told, if anything.
async function refresh() {
  const here = () => location.pathname + location.search;
  const address = isPosted || !regions(document).length ? "who" : here();
  const answer = await fetch(address, {
    headers: { "Fednode-Stamp": address === seen.address ? seen.stamp : "" },
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  if (answer.status === 401) return isPosted ? location.replace("inbox") : location.reload();
  if (answer.status === 204 || (address === "who" && answer.ok)) return;
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  if (!answer.ok) throw new Error("refused", { cause: page.querySelector("h1")?.textContent });
  if (address !== here()) return;
  const isDone = regions(page).map(update).every(Boolean);
  // Even if no region differs, something outside them may have changed.
  dispatchEvent(new Event("live:fetched"));
  if (!isDone) {
    return isPressed ? "" : "This page has changed. It updates once no text is selected.";
  }
  seen = { address, stamp: answer.headers.get("Fednode-Stamp") };
}

async function look() {
  let message;
  try {
    message = (await refresh()) ?? "";
    [heard, failures] = [new Date(), 0];
  } catch (error) {
    failures += 1;
    message = `${error.cause ?? "The peer is out of reach"}. This page is as of ${inZone.format(heard)}. Trying again.`;
  }
  if (status.textContent !== message) status.textContent = message;
}

showTimes(document);
// Also for what a page's own script brings in.
new MutationObserver(() => showTimes(document)).observe(document.body, { childList: true, subtree: true });
addEventListener("pointerdown", (event) => (isPressed = event.button === 0 && !event.target.closest("select")));
for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, () => (isPressed = false));
for (const name of ["visibilitychange", "online"]) addEventListener(name, () => wake());
addEventListener("live:refresh", () => {
  isBehind = true;
  wake();
});
addEventListener("pageshow", (event) => event.persisted && wake());

(async () => {
  for (;;) {
    await new Promise((resume) => {
      wake = resume;
      if (isBehind) resume();
      else setTimeout(resume, Math.min(PAUSE_MS * 2 ** failures, LONGEST_PAUSE_MS));
    });
    isBehind = false;
    if (!document.hidden) await look();
  }
})();
