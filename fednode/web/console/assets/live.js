// Keeps each element that has `data-live` and an id as the peer would draw it now.
// A region may take the change into its own hands, by cancelling the event `live:update`.

const PAUSE_MS = 2000;
const drawn = new Map();
const regions = (root) => root.querySelectorAll("[data-live][id]");

async function refresh() {
  const answer = await fetch(location.href);
  if (answer.status === 401) return location.reload();
  if (!answer.ok) return;
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  for (const fresh of regions(page)) {
    const region = document.getElementById(fresh.id);
    if (!region || drawn.get(fresh.id) === fresh.innerHTML) continue;
    drawn.set(fresh.id, fresh.innerHTML);
    const update = new CustomEvent("live:update", { detail: fresh, cancelable: true, bubbles: true });
    if (region.dispatchEvent(update)) region.replaceChildren(...fresh.childNodes);
  }
}

for (const region of regions(document)) drawn.set(region.id, region.innerHTML);
while (drawn.size) {
  await new Promise((resume) => setTimeout(resume, PAUSE_MS));
  if (!document.hidden) await refresh().catch(() => {});
}
