// Byte strings, hashes and the two ways in which a check can stop.
const { createHash } = require("node:crypto");

/** A failed check. `code` is the finding's code in docs/formats/bundle.md. */
class Refused extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** Input of a later format, which is an error and no verdict. */
class NewerFormat extends Error {}

/** A check that this Node.js cannot make, which is an error and no verdict. */
class Unsupported extends Error {
  code = "unsupported";
}

function need(condition, code, message) {
  if (!condition) throw new Refused(code, message);
}

/** Run `check`, and give its refusal another code. */
function refusedAs(code, check) {
  try {
    return check();
  } catch (error) {
    throw error instanceof Refused ? new Refused(code, error.message) : error;
  }
}

const EMPTY = Buffer.alloc(0);
const ZERO = Buffer.alloc(32);
const LIMIT = 2n ** 63n;
const ALGORITHMS = new Map([[32, "sha256"], [64, "sha3-512"]]);

const join = (...parts) => Buffer.concat(parts.map((part) => Buffer.from(part)));
const hash = (algorithm, ...parts) => createHash(algorithm).update(join(...parts)).digest();
const sha256 = (...parts) => hash("sha256", ...parts);
const label = (use) => `fednode/v1/${use}\0`;
const hex = (bytes) => bytes.toString("hex");
const sized = (bytes) => join(u32(Buffer.byteLength(bytes)), bytes);

function u32(number) {
  const bytes = Buffer.alloc(4);
  bytes.writeUInt32BE(number);
  return bytes;
}

function u64(number) {
  const bytes = Buffer.alloc(8);
  bytes.writeBigUInt64BE(BigInt(number));
  return bytes;
}

// JavaScript orders strings by UTF-16 units; the formats order them by UTF-8 bytes.
const compare = (a, b) => Buffer.compare(Buffer.from(a), Buffer.from(b));
const isSortedSet = (items) => items.every((item, i) => i === 0 || compare(items[i - 1], item) < 0);
const sortedSet = (items) =>
  [...items].sort(compare).filter((item, i, all) => i === 0 || compare(all[i - 1], item) !== 0);

function utf8(bytes, code) {
  const text = bytes.toString("utf8");
  need(Buffer.from(text).equals(bytes), code, "text is not UTF-8");
  return text;
}

function base64(text, code) {
  const bytes = Buffer.from(text, "base64");
  need(bytes.toString("base64") === text, code, "base64 is not in its one spelling");
  return bytes;
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

module.exports = {
  ALGORITHMS, EMPTY, LIMIT, NewerFormat, Refused, Unsupported, ZERO, base64, compare, groupBy, hash, hex,
  isSortedSet, join, label, need, refusedAs, sha256, sized, sortedSet, u32, u64, utf8,
};
