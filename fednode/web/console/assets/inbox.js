// Keeps the cards up to date, and sends answers without leaving the page.
// Invariant: a card is never removed or put in another order, and a note is never replaced.

// A button that has just moved or appeared takes no press, since that was meant for something else.
const SETTLE_MS = 1000;
const RETRY_MS = 3000;
const OPEN = ["waiting", "approved"];

const region = document.getElementById("steps");
const list = region?.querySelector(".cards");
// Each part as the peer last drew it.
const drawn = new WeakMap();
// How many times each card has been drawn or answered, which tells a late reply.
const turns = new WeakMap();
// The cards that the peer's list no longer has.
let gone = [];
let pointer = null;
let count = Number(region?.querySelector("[data-count]")?.dataset.count);

const all = (root, selector) => [...root.querySelectorAll(selector)];
const words = (element) => element.textContent.replace(/\s+/g, " ").trim();
// Whether or not its times are in the reader's zone yet.
const markup = (part) => part.innerHTML.replace(/<time (datetime="[^"]*").*?<\/time>/g, "$1");
const noteOf = (card) => card.querySelector("textarea");
const pageOf = (card) => card.dataset.page + ("brief" in region.dataset ? "&brief=1" : "");
const top = (element) => element.getBoundingClientRect().top;
const isInSight = (element) => element.offsetParent && top(element) > -50 && top(element) < innerHeight;
const nextTurn = (card) => turns.set(card, (turns.get(card) ?? 0) + 1).get(card);

function announce(text) {
  const news = document.getElementById("news");
  news.append(Object.assign(document.createElement("span"), { textContent: `${text} ` }));
  if (news.children.length > 5) news.firstChild.remove();
}

function pause(button) {
  button.setAttribute("aria-disabled", "true");
  clearTimeout(button.settling);
  button.settling = setTimeout(() => button.removeAttribute("aria-disabled"), SETTLE_MS);
}

// Whatever `change` does, the card that the reader is at stays where it is on the screen.
async function steadily(change) {
  const cards = all(list, ".step");
  const pointed = pointer && document.elementFromPoint(...pointer)?.closest(".step");
  const focused = document.activeElement.closest(".step");
  const held = pointed ?? focused ?? cards.find((card) => card.getBoundingClientRect().bottom > 0);
  const form = held?.querySelector("form");
  const mark = form && isInSight(form) ? form : held;
  const markTop = mark && top(mark);
  const places = new Map(all(list, "button").map((button) => [button, top(button)]));
  for (const card of cards) card.style.minHeight = `${card.getBoundingClientRect().height}px`;
  change();
  // So that new times are in the reader's zone, which may take another line.
  await null;
  const shift = mark?.offsetParent ? top(mark) - markTop : 0;
  if (shift) {
    // A short page could not scroll that far.
    document.body.style.minHeight = `${scrollY + shift + innerHeight}px`;
    scrollBy({ top: shift, behavior: "instant" });
  }
  for (const button of all(list, "button")) {
    if (isInSight(button) && !(Math.abs(places.get(button) - top(button)) < 2)) pause(button);
  }
  if (focused && !focused.contains(document.activeElement)) focused.focus({ preventScroll: true });
}

function redraw(part, fresh) {
  if (drawn.get(part) === markup(fresh)) return;
  drawn.set(part, markup(fresh));
  const focused = part.contains(document.activeElement) && document.activeElement;
  part.replaceChildren(...fresh.childNodes);
  // Only its very like takes the focus, and never another answer's button.
  const heir = focused && all(part, focused.tagName).find((one) => words(one) === words(focused));
  if (heir) heir.focus({ preventScroll: true });
}

function adopt(card) {
  for (const part of all(card, "[data-part]")) drawn.set(part, markup(part));
  const note = noteOf(card);
  if (note) note.value ||= sessionStorage.getItem(card.dataset.page) ?? "";
  showForm(card);
}

function showForm(card) {
  const note = noteOf(card);
  if (!note) return;
  const isOver = !OPEN.includes(card.dataset.state);
  if (isOver && !note.value && note.form.contains(document.activeElement)) card.focus({ preventScroll: true });
  note.form.hidden = isOver && !note.value;
}

function update(card, fresh) {
  nextTurn(card);
  const isNews = words(card.querySelector(".badge")) !== words(fresh.querySelector(".badge"));
  card.toggleAttribute("data-unsettled", "unsettled" in fresh.dataset);
  card.dataset.state = fresh.dataset.state;
  for (const part of all(card, "[data-part]")) redraw(part, fresh.querySelector(`[data-part="${part.dataset.part}"]`));
  showForm(card);
  if (isNews) announce(`${words(card.querySelector(".badge"))}: ${words(card.querySelector("h2"))}.`);
}

async function fetched(card, options) {
  const answer = await fetch(pageOf(card), options);
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  return { fresh: page.getElementById(card.id), why: page.querySelector("main .notice.bad") ?? page.querySelector("h1") };
}

// For a card that has left the list.
async function follow(card) {
  const turn = nextTurn(card);
  const { fresh } = await fetched(card).catch(() => ({}));
  if (turns.get(card) !== turn) return;
  if (fresh) steadily(() => update(card, fresh));
  else setTimeout(follow, RETRY_MS, card);
}

function merge(page) {
  const listed = all(page, ".step");
  gone = all(list, ".step").filter((card) => !listed.some((one) => one.id === card.id));
  const added = listed.filter((fresh) => !document.getElementById(fresh.id));
  steadily(() => {
    for (const fresh of listed) {
      const card = document.getElementById(fresh.id);
      if (!card) adopt(list.appendChild(fresh));
      else if (card.dataset.state === fresh.dataset.state || !("brief" in region.dataset)) update(card, fresh);
      // The list may have been drawn before the reader's own answer.
      else gone.push(card);
    }
    for (const part of all(region, "[data-around]")) {
      redraw(part, page.querySelector(`[data-around="${part.dataset.around}"]`));
    }
  });
  const counted = page.querySelector("[data-count]");
  if (!counted) return;
  document.title = page.ownerDocument.title;
  const [before, total] = [count, `${words(region.querySelector(".count span"))}.`];
  count = Number(counted.dataset.count);
  if (added.length === 1) announce(`New: ${words(added[0].querySelector("h2"))}. ${total}`);
  else if (added.length || count > before) announce(`New steps. ${total}`);
}

async function send(card, form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  const note = noteOf(card);
  const said = card.querySelector(".said");
  form.isSending = true;
  const { fresh, why } = await fetched(card, { method: "POST", body }).catch(() => ({}));
  form.isSending = false;
  steadily(() => {
    if (!fresh) {
      const text = why ? `Your answer was not recorded: ${words(why)}` : "The peer did not answer, so your answer may not be on record. It is safe to try again.";
      said.replaceChildren(Object.assign(document.createElement("p"), { className: "verdict bad", textContent: text }));
      return;
    }
    if (!fresh.querySelector("[data-unsent]") && note.value === body.get("note").replaceAll("\r\n", "\n")) {
      note.value = "";
      sessionStorage.removeItem(card.dataset.page);
    }
    said.replaceChildren(...fresh.querySelector(".said").childNodes);
    const was = card.dataset.state;
    update(card, fresh);
    if (was === card.dataset.state && !said.hasChildNodes()) announce("Your approval is on record. The step needs more.");
  });
  dispatchEvent(new Event("live:refresh"));
}

if (region) {
  for (const card of all(list, ".step")) adopt(card);
  for (const part of all(region, "[data-around]")) drawn.set(part, markup(part));
  for (const type of ["pointermove", "pointerdown"]) {
    addEventListener(type, (event) => (pointer = [event.clientX, event.clientY]));
  }
  addEventListener("keydown", () => (pointer = null));
  // A phone's keyboard changes only the height.
  let width = innerWidth;
  addEventListener("resize", () => {
    if (width !== innerWidth) for (const card of all(list, ".step")) card.style.minHeight = "";
    width = innerWidth;
  });
  region.addEventListener("live:update", (event) => {
    event.preventDefault();
    merge(event.detail);
  });
  addEventListener("live:fetched", () => {
    for (const card of gone) if ("unsettled" in card.dataset) follow(card);
  });
  // It outlasts a reload, and the move to the step's own page.
  region.addEventListener("input", ({ target }) => {
    sessionStorage.setItem(target.closest(".step").dataset.page, target.value);
  });
  region.addEventListener("submit", (event) => {
    event.preventDefault();
    const { target: form, submitter: button } = event;
    if (!form.isSending && !button.hasAttribute("aria-disabled")) send(form.closest(".step"), form, button);
  });
}
