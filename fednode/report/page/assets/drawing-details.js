// The panel beside the cards. What only one page knows of a node comes from its `source`.
"use strict";
// A span's fields that say little of what it did.
const SPAN_DETAILS = ["span", "other_attributes", "span_events", "log_records"];
const OPEN_LINKS = 6;
const part = (title, ...body) => el("section", "", el("h4", "", title), body);

// It names the card that it selects, even for an outcome that lies on its step's card.
function link(ref) {
  if (!graph.nodes.has(ref)) return source.notDrawn(ref);
  const { node } = graph.data.rows[graph.rowOf.get(ref)];
  const made = having({ href: source.addressOf(node.ref), "data-card": node.ref }, el("a", "link", text(label(node))));
  return node.ref === ref ? made : el("span", "", "the outcome of ", made);
}

function facts(pairs) {
  const known = pairs.filter(([, value]) => value !== null && value !== undefined && value.length !== 0);
  const cell = (value) => (typeof value === "object" ? value : text(value));
  return el("dl", "", known.map(([name, value]) =>
    [el("dt", "", text(name)), el("dd", "", [value].flat().map((one) => el("div", "", cell(one))))]));
}

function value(field, node) {
  const cut = field.cut && el("p", "note", `Cut in this page: the first ${number(field.cut[0])} of ` +
    `${number(field.cut[1])} characters, and search reads only this part. `, source.whole(field, node));
  // One that scrolls must be within the keyboard's reach.
  const scrolls = field.text.length > 400 || field.text.split("\n").length > 12;
  const shown = el("pre", `${field.type === "JSON" ? "json" : ""}${scrolls ? " long" : ""}`, field.text || " ");
  return el("div", "", cut, having({ title: field.type, ...(scrolls && { tabindex: 0 }) }, shown),
    ["base64", "repr"].includes(field.type) && el("small", "", field.type));
}

const isDetail = (node, field) => isSpan(node) && SPAN_DETAILS.includes(field.name);
const spanDetails = (node) => node.fields.filter((field) => isDetail(node, field))
  .map((field) => el("div", "", text(node.kind === "outcome" ? `${field.name}, at its end` : field.name, "muted"), value(field, node)));

function fields(node) {
  if (node.unsent_bytes) return source.unsent(node);
  if (node.sealed) return el("p", "", chips([["", "quiet", "▨ withheld"]]), " Only the header was disclosed.");
  const pairs = [
    ...node.fields.filter((field) => !isDetail(node, field)).map((field) => [field.name, value(field, node)]),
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
  const typed = node.fields.find((field) => field.name === "source");
  return [node.tables.length ? node.tables.map((one) => table(one)) : el("p", "", `Here, ${node.gist}.`),
    typed ? el("details", "", el("summary", "", "The policy's file, as it was typed"), value(typed, node))
      : node.tables.length > 0 && el("p", "muted", "These rules are what judges a step. The file that they were typed in, with its comments, stays with its owner.")];
}

function ruling(node) {
  if (node.observed) return [el("p", "note", "Imported after the fact. It was not admitted: no gate could have stopped it.")];
  if (!node.decision) return source.ruling(node);
  const { policy, cites, warnings, engines } = node.decision;
  const verdict = node.kind === "refusal"
    ? node.record.failures.map((one) => el("p", "reason", el("b", "", "Refused by ", text(one.rule)),
      el("br"), text(one.reason), one.cause && text(` (${one.cause})`)))
    : el("p", "", policy ? "Admitted under the policy that it cites." : "Admitted by the built-in checks. It cites no policy.");
  return [verdict, ...source.ruling(node),
    facts([["policy", policy && link(policy)], ["warnings", warnings], ["engines", engines],
      ...cites.map((cite) => [`${cite.role} ${cite.name}`, cite.ref ? link(cite.ref) : "none"])])];
}

const clock = (time) => time.replace(/T(.{8}).*/, " $1 UTC");

function approval(node, [refusal, given, retries]) {
  const named = (ref, ...words) => el("span", "", ref === node.ref ? "this card" : link(ref), ...words);
  const { actor, time } = graph.nodes.get(given), rules = graph.nodes.get(refusal).record.failures.map((one) => one.rule);
  const retried = retries.map((ref) => named(ref, graph.nodes.get(ref).kind === "refusal" ? ", refused" : ", admitted"));
  return facts([["refusal", named(refusal, ", under ", text(rules.join(", ")))],
    ["approval", named(given, ", given by ", el("b", "", text(actor)), ` at ${clock(time)}`)],
    ["retry", retries.length ? retried : "none is shown"]]);
}

function denial(ref) {
  const { actor, time, fields: given } = graph.nodes.get(ref);
  return facts([["denial", el("span", "", link(ref), ", by ", el("b", "", text(actor)), ` at ${clock(time)}`)],
    ...given.map((one) => [one.name, value(one, graph.nodes.get(ref))])]);
}

function someLinks(refs) {
  const all = refs.map((ref) => link(ref)), rest = all.splice(OPEN_LINKS).map((one) => el("div", "", one));
  return rest.length ? [...all, el("details", "", el("summary", "", `${number(rest.length)} more`), rest)] : all;
}

function links(row) {
  const { node } = row, children = row.children.map((place) => graph.data.rows[place].node);
  const below = (nested) => someLinks(children.filter((one) => (one.nested_in === node.ref) === nested).map((one) => one.ref));
  return facts([["rests on", someLinks(node.parents.slice(node.nested_in ? 1 : 0))], ["acts under", node.under && link(node.under)],
    ["leads to", below(false)], ["encloses", below(true)], ...source.links(row)]);
}

function describe(row) {
  const { node, folded } = row, rule = ruling(node), related = links(row);
  const record = Object.entries(node.kind === "refusal" ? node.record.record : node.record)
    .map(([name, given]) => [name, given && ["prior", "policy"].includes(name) ? link(given) : given]);
  const details = members(row).flatMap(spanDetails);
  const unknown = row.marks.some(([name]) => name === "unknown");
  return [
    el("h3", "", text(node.name), " ", caption(node), " ", text(`at ${companyOf(node.ref)}`, "kind")),
    el("p", "marks", chips(row.marks), node.rechecked && text("decision re-run", "chip quiet")),
    node.nested_in && el("p", "muted", "Ran inside ", link(node.nested_in), ". That is nesting, not data flow."),
    node.read_from_messages && el("p", "muted", "Read from messages: no span has this call's contents."),
    related.children.length > 0 && part("Links", related),
    source.warnings(row),
    node.approvals.length > 0 && part("Approval", node.approvals.map((one) => approval(node, one))),
    node.denial && part("Denial", denial(node.denial)),
    node.kind === "policy" && !node.unsent_bytes ? part("Rules", policyText(node)) : part("Fields", fields(node)),
    node.types.length > 0 && part("Types", facts(node.types.map((one) => [one.name, value(one)]))),
    node.outcome && (folded ? part(numbered("Outcome", folded), fields(folded)) : part("Outcome", link(node.outcome.ref))),
    unknown && part("Outcome", el("p", "", source.noOutcome)),
    rule.length > 0 && part("Decision", rule),
    details.length > 0 && part("The span's details", details),
    part("Header", facts([["time", node.time], ["actor", node.actor], ["run", node.lineage], ["place in run", node.seq],
      ["zone", node.zone], ...record, ["audience", node.audience],
      ["labels", node.envelope.labels], ["clears", node.clears], ["zones behind", node.envelope.zones]])),
    source.last(row),
  ].filter(Boolean);
}
