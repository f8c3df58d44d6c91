// The framing and order of a bundle's records: docs/formats/bundle.md.
const { NewerFormat, need } = require("./bytes");
const { Reader, decode } = require("./protobuf");

const MAX_RECORD = 84934656n;
const AFTER_INCLUSION = ["consistency", "censusProof", "prefix", "timestamp", "history"];
const check = (condition, message) => need(condition, "malformed", message);

function readRecords(file) {
  const [magic, version] = /^fedproof\/([1-9]\d{0,3})\n/.exec(file.toString("latin1", 0, 14)) ?? [];
  check(magic, "not a bundle");
  if (version !== "1") throw new NewerFormat(`a bundle of format ${version}`);
  const records = [];
  for (const reader = new Reader(file.subarray(magic.length)); !reader.done; ) {
    const length = reader.varint();
    check(length > 0n && length <= MAX_RECORD, "a record has the wrong length");
    records.push(decode("Record", reader.take(length)));
  }
  const last = records.pop();
  check(last?.end?.records === BigInt(records.length), "the last record does not count the others");
  return records;
}

function readBundle(file) {
  const records = readRecords(file);
  let at = 0;
  const next = (kind) => (records[at]?.which === kind ? records[at++][kind] : null);
  function every(kind) {
    const found = [];
    for (let record; (record = next(kind)); ) found.push(record);
    return found;
  }
  const bundle = { manifests: every("manifest"), fork: next("fork"), sections: [] };
  for (let head; !bundle.fork && (head = next("head")); ) {
    const section = { ...head, entries: every("entry"), inclusion: next("inclusion") };
    need(section.inclusion, "inclusion", "a section has no inclusion proof");
    for (const kind of AFTER_INCLUSION) section[kind] = [];
    for (let kind; AFTER_INCLUSION.includes((kind = records[at]?.which)); ) section[kind].push(next(kind));
    bundle.sections.push(section);
  }
  check(at === records.length, "the records are out of order");
  return bundle;
}

module.exports = { readBundle };
