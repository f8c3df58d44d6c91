// Signed notes, checkpoints and cosignatures: docs/formats/log.md.
const crypto = require("node:crypto");
const { LIMIT, Unsupported, base64, hex, join, need, sha256, utf8 } = require("./bytes");

const SIGNS = 1;
const COSIGNS = 4;
const COSIGNS_ML_DSA = 6;
// What comes before an ML-DSA-44 key in a SubjectPublicKeyInfo.
const ML_DSA_INFO = Buffer.from("30820532300b06096086480165030403110382052100", "hex");
const isKeyName = (name) => /^[^+\p{White_Space}]+$/u.test(name);

function parseKey(text, code) {
  const [, name, id, encoded] = /^([^+]+)\+([0-9a-f]{8})\+(.+)$/.exec(text) ?? [];
  need(name && isKeyName(name), code, "not a verifier key");
  const typed = base64(encoded, code);
  need(hex(sha256(name, "\n", typed)).startsWith(id), code, "the key's id is wrong");
  need(![SIGNS, COSIGNS].includes(typed[0]) || typed.length === 33, code, "the key's length is wrong");
  return { text, name, line: `${name}+${id}`, type: typed[0], publicKey: typed.subarray(1) };
}

/** "Quorums of replicas": the keys of 3r+1 replicas, as one. */
function quorumOf(members) {
  const needed = (2 * (members.length - 1)) / 3 + 1;
  return { members, needed, text: members.map(({ text }) => text).join(), publicKey: join(...members.map(({ publicKey }) => publicKey)) };
}

/** The members that have a line, or none if they are too few. */
function present(note, { members, needed }) {
  const found = members.filter(({ line }) => note.signatures.has(line));
  return found.length >= needed ? found : [];
}

/** The note's text, and its signatures by `name+id`. */
function parseNote(bytes, code) {
  const note = utf8(bytes, code);
  const cut = note.lastIndexOf("\n\n");
  need(bytes.length <= 16 << 20 && !/^\ufeff|[\0-\t\v-\x1f]/.test(note), code, "a note has a forbidden byte");
  need(cut >= 0 && note.endsWith("\n"), code, "a note has no signatures");
  const signatures = new Map();
  for (const line of note.slice(cut + 2, -1).split("\n")) {
    const [, name, encoded] = /^— ([^ ]+) ([^ ]+)$/.exec(line) ?? [];
    need(name && isKeyName(name), code, "not a signature line");
    const signed = base64(encoded, code);
    const key = `${name}+${hex(signed.subarray(0, 4))}`;
    need(signed.length > 4 && !signatures.has(key), code, "a signature is empty or repeated");
    signatures.set(key, signed.subarray(4));
  }
  need(signatures.size <= 1024, code, "too many signatures");
  return { text: note.slice(0, cut + 1), signatures };
}

function ed25519(key, message, signature) {
  const jwk = { kty: "OKP", crv: "Ed25519", x: key.publicKey.toString("base64url") };
  return crypto.verify(null, message, crypto.createPublicKey({ key: jwk, format: "jwk" }), signature);
}

/** Whether `key` signed the note. A wrong line of that key is refused. */
function signedBy(note, key, code) {
  if (key.members) return present(note, key).filter((member) => signedBy(note, member, code)).length > 0;
  const signature = note.signatures.get(key.line);
  if (!signature || key.type !== SIGNS) return false;
  need(ed25519(key, join(note.text), signature), code, `bad signature of ${key.name}`);
  return true;
}

function mlDsaKey(key) {
  try {
    return crypto.createPublicKey({ key: join(ML_DSA_INFO, key.publicKey), format: "der", type: "spki" });
  } catch {
    throw new Unsupported(`Node.js ${process.versions.node} cannot check the ML-DSA-44 cosignature of ${key.name}`);
  }
}

function subtreeSignedAt(head, key, signature) {
  const [name, origin, size] = [join(key.name), join(head.origin), Buffer.alloc(8)];
  if (key.publicKey.length !== 1312 || name.length > 255) return null;
  need(signature.length === 2428 && origin.length <= 255, "head", `bad cosignature of ${key.name}`);
  size.writeBigUInt64BE(head.size);
  const time = signature.readBigUInt64BE();
  const message = join("subtree/v1\n\0", [name.length], name, signature.subarray(0, 8), [origin.length], origin, Buffer.alloc(8), size, head.root);
  need(time < LIMIT && crypto.verify(null, message, mlDsaKey(key), signature.subarray(8)), "head", `bad cosignature of ${key.name}`);
  return time || null;
}

/** When `key` cosigned the note, or null. A wrong line of that key is refused. */
function cosignedAt(note, key) {
  if (key.members) {
    const times = present(note, key).map((member) => cosignedAt(note, member));
    return times.sort((a, b) => Number(b - a))[key.needed - 1] ?? null;
  }
  const signature = note.signatures.get(key.line);
  if (signature && key.type === COSIGNS_ML_DSA) return subtreeSignedAt(note, key, signature);
  if (!signature || key.type !== COSIGNS) return null;
  need(signature.length === 72, "head", `bad cosignature of ${key.name}`);
  const time = signature.readBigUInt64BE();
  const message = join(`cosignature/v1\ntime ${time}\n`, note.text);
  need(time < LIMIT && ed25519(key, message, signature.subarray(8)), "head", `bad cosignature of ${key.name}`);
  return time;
}

function parseHead(bytes) {
  const note = parseNote(bytes, "head");
  const [, origin, size, encoded] = /^([^\n]+)\n(0|[1-9]\d*)\n([^\n]+)\n(?:[^\n]+\n)*$/.exec(note.text) ?? [];
  need(origin && Buffer.byteLength(note.text) <= 65536, "head", "not a checkpoint");
  const head = { ...note, origin, size: BigInt(size), root: base64(encoded, "head") };
  need(head.size < LIMIT && head.root.length === 32, "head", "a checkpoint's size or root is wrong");
  return head;
}

module.exports = { COSIGNS, SIGNS, cosignedAt, parseHead, parseKey, parseNote, quorumOf, signedBy };
