// The text of a manifest: docs/formats/manifest.md, "Bytes".
const { LIMIT, NewerFormat, base64, isSortedSet, need, utf8 } = require("./bytes");
const { isPartition, isRef } = require("./names");
const { COSIGNS, SIGNS, parseKey } = require("./note");

const NUMBER = "(0|[1-9]\\d{0,18})";
const WORD = "([!-~]+)";
const STATEMENTS = {
  member: `${WORD}\n  admin-key ${WORD}`,
  "outside-witness": `${WORD}\n  witness-key ${WORD}(?:\n  url https?://[!-~]{1,1000})?`,
  partition: [
    WORD, `owner ${WORD}`, "hash (sha256|sha3-512)", "peer-address [!-~]+:\\d+", "api-address [!-~]+:\\d+",
    `generation ${NUMBER}`, `log-key ${WORD}`, `witness-key ${WORD}`,
    `certificate ${WORD}((?:\n  witnessed-by [!-~]+)*)`, `tolerated-liars ${NUMBER}`,
    `quorum ${NUMBER} of ${NUMBER}`,
  ].join("\n  "),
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

function partition(name, owner, algorithm, generation, logKey, witnessKey, certificate, by, liars, quorum, of) {
  const origin = `${name}/_log/${generation}`;
  const witnesses = by.split("\n  witnessed-by ").slice(1);
  const [n, f] = [witnesses.length, Number(liars)];
  check(isSortedSet(witnesses) && n <= 32 && Number(of) === n, `${name}'s witnesses are miscounted`);
  check(f < Math.max(n, 1) && Number(quorum) === (n && ((n + f) >> 1) + 1), `${name}'s quorum is wrong`);
  check(base64(certificate, "manifest").length <= 4096, "a certificate is too large");
  return {
    owner, algorithm, origin, certificate, witnesses, liars: f, quorum: Number(quorum),
    generation: Number(generation),
    logKey: keyNamed(logKey, origin, COSIGNS),
    witnessKey: keyNamed(witnessKey, `${name}/_witness`, SIGNS),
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
  if (format && format !== "1") throw new NewerFormat(`a manifest of format ${format}`);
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
