// Leads from an address for anyone to that page in this browser's own folder.
// It never picks between two people, nor moves on from a sign-in that has ended.

const door = document.getElementById("signed-out");
const choices = document.getElementById("sign-ins");
const page = door.dataset.next + location.hash;

// As `signed_in.js` stored them, the newest first.
const folders = () =>
  Object.keys(localStorage)
    .filter((key) => /^\/console\/[0-9a-f]{32}\/$/.test(key))
    .sort((a, b) => parseInt(localStorage.getItem(b)) - parseInt(localStorage.getItem(a)));

async function whoIsAt(folder) {
  const answer = await fetch(`${folder}who`);
  if (answer.status === 401) return localStorage.removeItem(folder);
  // A peer that cannot say now will say why on the page itself.
  if (!answer.ok) return { folder, label: `an earlier sign-in (${folder.slice(9, 13)})` };
  const { name, scope, lineage } = await answer.json();
  return { folder, label: `${name}, ${scope}${lineage && ` of ${lineage}`}` };
}

function choice({ folder, label }) {
  const link = Object.assign(document.createElement("a"), { className: "button", href: folder + page });
  link.append("Continue as ", Object.assign(document.createElement("bdi"), { textContent: label }));
  return link;
}

async function offer() {
  const live = (await Promise.all(folders().map(whoIsAt))).filter(Boolean);
  const people = live.filter((one, at) => live.findIndex(({ label }) => label === one.label) === at);
  if (people.length === 1 && "goOn" in door.dataset) return location.replace(people[0].folder + page);
  choices.replaceChildren(choices.firstElementChild, ...people.map(choice));
  choices.hidden = !people.length;
}

if (page !== "inbox") sessionStorage.setItem("wanted", page);
// A link that is opened in another tab signs this one in too.
addEventListener("storage", offer);
await offer();
