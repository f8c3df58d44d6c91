// The text of a manifest: docs/formats/manifest.md, "Bytes".
const { LIMIT, NewerFormat, base64, isSortedSet, need, utf8 } = require("./bytes");
const { isPartition, isRef } = require("./names");
const { COSIGNS, SIGNS, parseKey, quorumOf } = require("./note");

const NUMBER = "(0|[1-9]\\d{0,18})";
const WORD = "([!-~]+)";
const lines = (...parts) => parts.map((part) => `\n  ${part}`).join("");
const ADDRESS = "[!-~]+:\\d+";
const PEER = lines(
  `peer-address ${ADDRESS}`, `api-address ${ADDRESS}`, `generation ${NUMBER}`, `log-key ${WORD}`,
  `witness-key ${WORD}`, `certificate ${WORD}`,
);
const REPLICA = lines(
  "replica ([a-z0-9][a-z0-9.-]{0,62})", `peer-address ${ADDRESS}`, `api-address ${ADDRESS}`, `engine-address ${ADDRESS}`,
  `log-key ${WORD}`, `witness-key ${WORD}`, `engine-key ${WORD}`, `certificate ${WORD}`,
);
const STATEMENTS = {
  member: `${WORD}\n  admin-key ${WORD}`,
  "outside-witness": `${WORD}\n  witness-key ${WORD}(?:\n  url https?://[!-~]{1,1000})?`,
  partition: [
    WORD, lines(`owner ${WORD}`, "hash (sha256|sha3-512)"), "((?:\n  (?!witnessed-by)[ -~]+)+)",
    "((?:\n  witnessed-by [!-~]+)*)", lines(`tolerated-liars ${NUMBER}`, `quorum ${NUMBER} of ${NUMBER}`),
  ].join(""),
  "remove-member": WORD,
  "remove-outside-witness": WORD,
  "remove-partition": WORD,
  handover: `${WORD} ${WORD}`,
  head: `${WORD} ${NUMBER} ${WORD}`,
};
const KEYWORDS = Object.keys(STATEMENTS);
const check = (condition, message) => need(condition, "manifest", message);

function keyNamed(text, name, wrongType) {
  const key = parseKey(text, "manifest");
  check(key.name === (name ?? key.name) && key.type !== wrongType, `${key.name} is the wrong key`);
  return key;
}

function server(prefix, generation, logKey, witnessKey, certificate) {
  const origin = `${prefix}/_log/${generation}`;
  check(base64(certificate, "manifest").length <= 4096, "a certificate is too large");
  return {
    origin, certificate,
    generation: Number(generation),
    logKey: keyNamed(logKey, origin, COSIGNS),
    witnessKey: keyNamed(witnessKey, `${prefix}/_witness`, SIGNS),
  };
}

/** "Replicas": the lines between `hash` and the witnesses. */
function replicated(prefix, text) {
  const replicas = [...text.matchAll(new RegExp(REPLICA, "gy"))].map(([block, name, logKey, witnessKey, engine, certificate]) => (
    { block, name, engineKey: base64(engine, "manifest"), ...server(prefix, 1, logKey, witnessKey, certificate) }
  ));
  const count = replicas.length;
  check(count >= 4 && count <= 31 && count % 3 === 1 && isSortedSet(replicas.map(({ name }) => name)), `${prefix}'s replicas are miscounted`);
  for (const { logKey, witnessKey, engineKey } of replicas) {
    check(logKey.type === SIGNS && witnessKey.type === COSIGNS && engineKey.length === 32, "a replica's key is not Ed25519");
  }
  const [logKey, witnessKey] = ["logKey", "witnessKey"].map((use) => quorumOf(replicas.map((one) => one[use])));
  check(text === replicas.map(({ block }) => block).join("") + lines(`signed-by ${logKey.needed} of ${count}`), `${prefix}'s signed-by is wrong`);
  return { replicas, logKey, witnessKey, origin: replicas[0].origin, generation: 1 };
}

function partition(name, owner, algorithm, servers, by, liars, quorum, of) {
  const peer = new RegExp(`^${PEER}$`).exec(servers);
  const witnesses = by.split("\n  witnessed-by ").slice(1);
  const [n, f] = [witnesses.length, Number(liars)];
  check(isSortedSet(witnesses) && n <= 32 && Number(of) === n, `${name}'s witnesses are miscounted`);
  check(f < Math.max(n, 1) && Number(quorum) === (n && ((n + f) >> 1) + 1), `${name}'s quorum is wrong`);
  return {
    owner, algorithm, witnesses, liars: f, quorum: Number(quorum), replicas: [],
    ...(peer ? server(name, ...peer.slice(1)) : replicated(name, servers)),
  };
}

const VALUES = {
  member(name, text) {
    const adminKey = keyNamed(text, name, COSIGNS);
    check(adminKey.type === SIGNS, "an admin key is of an unknown type");
    return { adminKey };
  },
  "outside-witness": (_, text) => ({ witnessKey: keyNamed(text, null, SIGNS) }),
  partition,
  handover(_, ref) {
    check(isRef(ref), "a handover names no node");
    return { ref };
  },
  head(_, size, encoded) {
    const root = base64(encoded, "manifest");
    check(BigInt(size) < LIMIT && root.length === 32, "a recorded head is malformed");
    return { size: BigInt(size), root };
  },
};

/** A version's number and `previous`, and for each keyword a Map of what it states. */
function parseVersion(text) {
  const [opening, ...blocks] = text.slice(0, -1).split("\n\n");
  const format = /^fednode federation manifest, format ([1-9]\d*)\n/.exec(opening)?.[1];
  if (Number(format) > 2) throw new NewerFormat(`a manifest of format ${format}`);
  const numbered = new RegExp(`^.*\nversion ${NUMBER}(?:\nprevious ([0-9a-f]{64}))?$`).exec(opening);
  check(format && numbered, "not a manifest");
  const version = { number: Number(numbered[1]), previous: numbered[2] };
  for (const keyword of KEYWORDS) version[keyword] = new Map();
  const order = blocks.map((block) => {
    const [keyword] = block.split(" ");
    const match = KEYWORDS.includes(keyword) && new RegExp(`^${keyword} ${STATEMENTS[keyword]}$`).exec(block);
    check(match && (keyword === "head" || isPartition(match[1])), `a malformed statement: ${keyword}`);
    version[keyword].set(match[1], { block, ...VALUES[keyword]?.(...match.slice(1)) });
    return `${KEYWORDS.indexOf(keyword)} ${match[1]}`;
  });
  check(isSortedSet(order), "statements are out of order");
  const hasReplicas = [...version.partition.values()].some(({ replicas }) => replicas.length > 0);
  check(format === (hasReplicas ? "2" : "1"), "the format is not that of what it states");
  return version;
}

/** The signed bytes of each version in a file, whose white space may have been changed. */
function splitFile(bytes) {
  const lines = utf8(bytes, "manifest").replace(/^\ufeff/, "").split("\n");
  const versions = [];
  let signing = true;
  for (const line of lines.map((raw) => raw.replace(/^[ \t\r]+|[ \t\r]+$/g, "")).filter(Boolean)) {
    const [word] = line.split(" ");
    if (signing && (word !== "—" || versions.length === 0)) versions.push("");
    const opens = KEYWORDS.includes(word) || (word === "—" && !signing);
    const flush = ["fednode", "version", "previous", "—"].includes(word);
    versions[versions.length - 1] += `${opens ? "\n" : flush ? "" : "  "}${line}\n`;
    signing = word === "—";
  }
  return versions.map((version) => Buffer.from(version));
}

module.exports = { parseVersion, splitFile };
