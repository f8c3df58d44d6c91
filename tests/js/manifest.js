// The chain of versions, and whose signatures count: docs/formats/manifest.md.
const { hex, need, sha256 } = require("./bytes");
const { isUnder, ownerAmong } = require("./names");
const { cosignedAt, parseNote, signedBy } = require("./note");
const { parseVersion } = require("./statements");
const { EMPTY_ROOT, sameTree } = require("./tree");

const check = (condition, message) => need(condition, "manifest", message);
const TABLES = ["member", "outside-witness", "partition"];

const witnessKeys = (state, { witnesses }) =>
  witnesses.map((name) => (state.partition.get(name) ?? state["outside-witness"].get(name)).witnessKey);

/** What must stay the same for a term to go on. */
function signersOf(state, name) {
  const entry = state.partition.get(name);
  const keys = entry && [entry.logKey, ...witnessKeys(state, entry)].map((key) => key.text);
  return entry && [entry.liars, ...entry.witnesses, ...keys].join(" ");
}

function applied(before, version) {
  const after = {};
  let changes = 0;
  for (const table of TABLES) {
    after[table] = new Map([...before[table], ...version[table]]);
    for (const [name, { block }] of version[table]) {
      check(before[table].get(name)?.block !== block, `${name} is restated unchanged`);
    }
    for (const name of version[`remove-${table}`].keys()) {
      check(!version[table].has(name) && after[table].delete(name), `${name} cannot be removed`);
    }
    changes += version[table].size + version[`remove-${table}`].size;
  }
  check(changes > 0, "the version changes nothing");
  return after;
}

function checkState({ member, partition, "outside-witness": outside }) {
  const owners = new Set([...partition.values()].map(({ owner }) => owner));
  check(owners.size > 0 && owners.size === member.size, "a member owns no partition");
  for (const [name, { owner, witnesses, replicas }] of partition) {
    check(!replicas.length || !witnesses.some((by) => outside.has(by)), `${name} has replicas and an outside witness`);
    check(member.has(owner) && !outside.has(name), `${name} has no owner, or is an outside witness`);
    check(witnesses.every((by) => partition.has(by) || outside.has(by)), `${name} has an unknown witness`);
    const parties = [owner, ...witnesses.filter((by) => partition.has(by)).map((by) => partition.get(by).owner)];
    check(new Set(parties).size === parties.length, `${name}'s witnesses are not independent`);
  }
}

/** Each key and certificate of a state, as `[role, value, key]`. */
function rolesIn(state) {
  const replicas = [...state.partition].flatMap(([name, entry]) => entry.replicas.map((one) => [`${name} ${one.name}`, one]));
  const holders = { ...state, partition: [...[...state.partition].filter(([, entry]) => !entry.replicas.length), ...replicas] };
  const ofKeys = (table, use) =>
    [...holders[table]].map(([name, entry]) => [`${table} ${name} ${use}`, hex(entry[use].publicKey), entry[use]]);
  return [
    ...ofKeys("member", "adminKey"), ...ofKeys("outside-witness", "witnessKey"),
    ...ofKeys("partition", "logKey"), ...ofKeys("partition", "witnessKey"),
    ...holders.partition.map(([name, { certificate }]) => [`certificate ${name}`, certificate]),
    ...replicas.map(([name, { engineKey }]) => [`engine ${name}`, hex(engineKey)]),
  ];
}

/** `cosigned` is a quorum above 0. `asOf` is null for a head that has no time. */
function cosignatures(head, { liars, quorum, witnessKeys: keys }, present) {
  const newestFirst = (by) => by.map((key) => cosignedAt(head, key)).filter((time) => time !== null).sort((a, b) => Number(b - a));
  const times = newestFirst(keys);
  const serving = keys.filter((key) => present.witnessKeys.some(({ text }) => text === key.text));
  const [first, second] = [times[quorum - 1], (serving.length === keys.length ? times : newestFirst(serving))[liars]];
  const asOf = first === undefined || second === undefined ? null : first < second ? first : second;
  return { quorate: times.length >= quorum, cosigned: first !== undefined, asOf };
}

class Manifest {
  texts = [];
  state = Object.fromEntries(TABLES.map((table) => [table, new Map()]));
  /** Each prefix ever listed: its newest entry, with the prefixes that were listed beside it. */
  listed = new Map();
  terms = [];
  adminKeys = new Map();
  roleOf = new Map();
  valueOf = new Map();
  keyOfLine = new Map();

  constructor(versions) {
    this.versions = versions;
    for (const version of versions) this.add(version);
    check(this.texts.length > 0, "the manifest is empty");
  }

  /** Take the next version, or one that is held. */
  add(bytes) {
    const note = parseNote(bytes, "manifest");
    const version = parseVersion(note.text);
    if (this.texts[version.number - 1] === note.text) return;
    const previous = this.texts.length ? hex(sha256(this.texts.at(-1))) : undefined;
    check(version.number === this.texts.length + 1 && version.previous === previous, "not the next version");
    const after = applied(this.state, version);
    checkState(after);
    this.assignRoles(after);
    this.checkPrefixes(version);
    this.checkReplicas(version);
    this.checkHeads(version, after);
    this.checkSignatures(note, version, after);
    this.record(note.text, version, after);
  }

  assignRoles(after) {
    const { roleOf, valueOf, keyOfLine } = this;
    for (const [role, value, key] of rolesIn(after)) {
      check(!roleOf.has(value) || valueOf.get(role) === value, `${role} was used before`);
      check(!key || (keyOfLine.get(key.line) ?? key.text) === key.text, "two keys share a name and id");
      roleOf.set(value, role);
      valueOf.set(role, value);
      if (key) keyOfLine.set(key.line, key.text);
    }
  }

  checkPrefixes(version) {
    const current = this.state.partition;
    let handovers = 0;
    for (const [name, { algorithm, generation, owner }] of version.partition) {
      const last = this.listed.get(name) ?? { algorithm, generation: 0 };
      const keeps = current.has(name) && generation === last.generation;
      check(algorithm === last.algorithm, `${name}'s hash changed`);
      check(keeps || generation === last.generation + 1, `${name}'s generation is wrong`);
      const above = current.has(name) ? undefined : ownerAmong(current.keys(), name);
      if (above === undefined) continue;
      const giver = current.get(above);
      const handed = version.handover.get(name)?.ref.startsWith(`${above}@${giver.algorithm}:`);
      check(handed && giver.owner === owner, `${name} was not handed over`);
      handovers += 1;
    }
    check(handovers === version.handover.size, "a handover of nothing");
  }

  checkReplicas(version) {
    const keysOf = ({ logKey, witnessKey, engineKey }) => [logKey.text, witnessKey.text, hex(engineKey)].join();
    for (const [name, { replicas }] of version.partition) {
      const old = this.listed.get(name)?.replicas;
      if (!old || old.length + replicas.length === 0) continue;
      check(old.length === replicas.length && this.state.partition.has(name), `${name} has another number of replicas, or returns`);
      const changed = replicas.filter((one) => !old.some(({ block }) => block === one.block));
      check(changed.length <= 1, `more than one replica of ${name} changes`);
      for (const one of changed) {
        const stays = old.find((other) => other.name === one.name);
        const wasListed = (term) => term.partition === name && term.replicas.some((other) => other.name === one.name);
        check(stays ? keysOf(stays) === keysOf(one) : !this.terms.some(wasListed), `${one.name} has other keys, or returns`);
      }
    }
  }

  checkHeads(version, after) {
    const ending = [...this.state.partition].filter(([name]) => signersOf(this.state, name) !== signersOf(after, name));
    check(ending.length === version.head.size, "a recorded head is missing or spare");
    for (const [, { origin }] of ending) {
      const head = version.head.get(origin);
      const { start } = this.terms.findLast((term) => term.origin === origin);
      check(head && (head.size > 0n || head.root.equals(EMPTY_ROOT)), `${origin} has no recorded head`);
      check(!start || head.size > start.size || sameTree(head, start), `${origin}'s head goes back`);
    }
  }

  checkSignatures(note, version, after) {
    const voters = [...this.state.member.values()];
    const votes = voters.filter(({ adminKey }) => signedBy(note, adminKey, "manifest")).length;
    check(voters.length === 0 || 2 * votes > voters.length, "no majority signed");
    const required = new Set(version.member.keys());
    const consenting = new Set();
    for (const [name, { owner }] of version.partition) {
      required.add(owner);
      const above = [...this.listed.keys()].filter((prefix) => isUnder(name, prefix));
      for (const prefix of above.sort((a, b) => b.length - a.length)) {
        required.add(this.listed.get(prefix).owner);
        consenting.add(prefix);
        if (this.state.partition.has(prefix)) break;
      }
    }
    for (const [prefix, { replicas, logKey }] of this.listed) {
      if (!replicas.length) continue;
      const [was, is] = [this.state, after].map(({ partition }) => ownerAmong(partition.keys(), prefix));
      const isTakenOver = ![prefix, undefined].includes(is) && [prefix, undefined].includes(was);
      if (isTakenOver || consenting.has(prefix)) check(signedBy(note, logKey, "manifest"), `the replicas of ${prefix} did not sign`);
    }
    const changed = (by) => version["outside-witness"].has(by) || version["remove-outside-witness"].has(by);
    for (const { owner, witnesses } of after.partition.values()) {
      if (witnesses.some(changed)) required.add(owner);
    }
    for (const name of required) {
      const keys = [this.adminKeys.get(name), version.member.get(name)?.adminKey].filter(Boolean);
      check(keys.every((key) => signedBy(note, key, "manifest")), `${name} did not sign`);
    }
  }

  record(text, version, after) {
    this.texts.push(text);
    this.state = after;
    for (const [name, { adminKey }] of version.member) this.adminKeys.set(name, adminKey);
    for (const term of this.terms) term.end ??= version.head.get(term.origin);
    const beside = [...after.partition.keys()];
    for (const [name, entry] of after.partition) {
      this.listed.set(name, { ...entry, beside });
      const last = this.terms.findLast((term) => term.origin === entry.origin);
      if (last && !last.end) continue;
      this.terms.push({ ...entry, partition: name, witnessKeys: witnessKeys(after, entry), start: last?.end });
    }
  }

  owns(partition, lineage) {
    return ownerAmong(this.listed.get(partition).beside, lineage) === partition;
  }

  /** The last generation before `generation` whose final head is neither empty nor among `trees`, or 0. */
  lastLost(partition, generation, trees) {
    const earlier = this.terms.filter((term) => term.partition === partition && term.generation < generation);
    const finals = [...new Map(earlier.map((term) => [term.generation, term.end]))];
    return finals.findLast(([, end]) => end.size > 0n && !trees.some((tree) => sameTree(tree, end)))?.[0] ?? 0;
  }

  /** "Rules for a head": null if it is untrusted. `later` is the result for a head that extends it. */
  judge(head, later = null) {
    const terms = this.terms.filter((term) => term.origin === head.origin);
    const signed = terms.filter((term) => signedBy(head, term.logKey, "head"));
    const covers = ({ start, end }) =>
      [start, end].some((bound) => bound && sameTree(bound, head)) ||
      ((!start || start.size < head.size) && (!end || head.size < end.size));
    const results = [];
    for (const term of (later && signed.length ? terms : signed).filter(covers)) {
      const present = this.terms.find(({ partition, end }) => partition === term.partition && !end);
      const retired = !present?.logKey.publicKey.equals(term.logKey.publicKey);
      const recorded = !term.end || sameTree(term.end, head);
      const panel = recorded || retired || term.quorum > 0 ? term : present;
      const counted = cosignatures(head, panel, present ?? panel);
      if (!retired || recorded || later || counted.cosigned) results.push({ ...counted, assumed: !recorded && (later?.assumed ?? true) });
    }
    return results.findLast(({ cosigned }) => cosigned) ?? results.findLast(({ quorate }) => quorate) ?? results.at(-1) ?? null;
  }
}

module.exports = { Manifest };
