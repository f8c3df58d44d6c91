// What is drawn is first described as plain objects, which search reads without building them.
// What others wrote enters the document only as text nodes.
"use strict";
const byId = (id) => document.getElementById(id);
const el = (tag, className, ...children) => ({ tag, className, children: children.flat(4).filter(Boolean) });
const having = (attributes, part) => ({ ...part, attributes });
const text = (value, className) => el("bdi", className, String(value));
const number = (value) => value.toLocaleString("en");
const counted = (total, noun) => `${number(total)} ${noun}${total === 1 ? "" : "s"}`;

function build(part) {
  if (typeof part === "string") return part;
  const made = document.createElement(part.tag);
  if (part.className) made.className = part.className;
  for (const [name, value] of Object.entries(part.attributes ?? {})) made.setAttribute(name, value);
  for (const child of part.children) made.append(build(child));
  return made;
}

// A link to a card has that card's name, by which search finds the card itself.
function wordsOf(part) {
  if (typeof part === "string") return part;
  if (part.attributes?.["data-card"]) return " ";
  const words = part.children.map(wordsOf).join("");
  return ["b", "bdi"].includes(part.tag) && !part.className ? words : `\n${words}\n`;
}

// Ends between two words, if there are two.
function excerpt(whole, most) {
  const line = whole.slice(0, 4 * most).trim().replace(/\s+/g, " ");
  if (line.length <= most && whole.length <= 4 * most) return line;
  const gap = line.lastIndexOf(" ", most);
  return `${gap > 0 ? line.slice(0, gap) : [...line].slice(0, most).join("")}…`;
}
