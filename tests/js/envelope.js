// Envelopes and history digests: docs/formats/node.md, "Envelope".
const { EMPTY, LIMIT, hash, join, label, sized, sortedSet, u32 } = require("./bytes");

const EVENTS = ["mutation", "delegation", "zone_transition", "approval"];

const isEvent = ({ core }) => EVENTS.includes(core.kind) || core.clears.length > 0;
const coreHash = (node) => hash(node.algorithm, label("core"), node.coreBytes);
const inheritedFrom = (parents) =>
  sortedSet(parents.map(({ envelope }) => envelope.history).filter((digest) => digest.length));

function historyDigest({ algorithm, inherited, event }) {
  const own = event.length ? join([1], event) : [0];
  return hash(algorithm, label("history"), u32(inherited.length), ...inherited.map(sized), own);
}

function envelopeOf(node, parents) {
  const { algorithm, core } = node;
  const qualified = (name) => `${core.partition}:${name}`;
  const passedOn = (field) => parents.flatMap(({ envelope }) => envelope[field]);
  const owners = parents.map((parent) => parent.core.partition);
  const origins = owners.filter((owner) => owner !== core.partition).map((owner) => `from:${owner}`);
  const labels = [...passedOn("labels"), ...[...core.labels, ...origins].map(qualified)];
  const depth = parents.reduce((most, { envelope }) => (envelope.depth < most ? most : envelope.depth + 1n), 0n);
  const inherited = inheritedFrom(parents);
  const event = isEvent(node) ? coreHash(node) : EMPTY;
  return {
    depth: depth < LIMIT ? depth : LIMIT - 1n,
    zones: sortedSet([...passedOn("zones"), ...(core.zone ? [qualified(core.zone)] : [])]),
    partitions: sortedSet([...passedOn("partitions"), ...owners, core.partition]),
    labels: sortedSet(labels.filter((name) => !core.clears.map(qualified).includes(name))),
    history: event.length || inherited.length > 1 ? historyDigest({ algorithm, inherited, event }) : inherited[0] ?? EMPTY,
  };
}

module.exports = { coreHash, envelopeOf, historyDigest, inheritedFrom, isEvent };
