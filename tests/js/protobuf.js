// Strict protobuf, and the messages of docs/formats/node.md and bundle.md.
const { EMPTY, need, utf8 } = require("./bytes");

// Each field is "number name type". `*` marks a repeated one, and `|` a member of the oneof.
const MESSAGES = {
  Record: `1 manifest |bytes, 2 head |Head, 3 entry |Entry, 4 inclusion |Inclusion,
    5 consistency |Consistency, 6 censusProof |CensusProof, 7 prefix |Prefix, 8 fork |Fork,
    9 timestamp |Timestamp, 10 history |History, 15 end |End`,
  Head: "1 note bytes, 2 census bytes",
  Entry: "1 index uint64, 2 header bytes, 3 body Body, 4 sums *Field",
  Inclusion: "1 hashes *bytes",
  Consistency: "1 note bytes, 2 hashes *bytes",
  CensusProof: "1 lineage string, 2 levels *CensusLevel, 3 runs *CensusRun",
  CensusLevel: "1 run bytes, 2 siblings *bytes, 3 otherKey bytes, 4 otherValue bytes",
  CensusRun: "1 lineage string, 2 count uint64, 3 root bytes",
  Prefix: "1 size uint64, 2 root bytes, 3 hashes *bytes",
  Fork: "1 smaller bytes, 2 larger bytes, 3 prefixRoot bytes, 4 hashes *bytes",
  Timestamp: "1 token bytes, 2 size uint64, 3 root bytes, 4 hashes *bytes",
  History: "1 algorithm string, 2 inherited *bytes, 3 event bytes",
  End: "1 records uint64",
  Body: "1 nonce bytes, 2 fields *Field",
  Field: "1 name string, 2 salt bytes, 3 encoding uint32, 4 value bytes, 5 commitment bytes",
  Core: `1 version uint32, 2 partition string, 3 lineage string, 4 seq uint64, 5 kind string,
    6 name string, 7 actor string, 8 zone string, 9 time uint64, 10 parents *Link, 11 body bytes,
    12 decision Decision, 13 audience *string, 14 under Link, 15 labels *string, 16 clears *string,
    17 predicate string, 18 idempotent bool, 19 queued bool, 20 observed bool, 32 outcome |Outcome,
    33 refusal |Refusal, 34 delegation |Delegation, 35 reply |Status, 36 mutation |Mutation,
    37 zone_transition |Transition, 38 census |Census, 39 grant |Grant, 40 close |Status,
    41 verification |Verification, 42 policy |PolicyOutline, 43 approval |Approver, 44 total |TotalSetting`,
  Link: "1 partition string, 2 id bytes, 3 takes *string",
  Decision: "1 policy bytes, 2 cites *Citation, 3 engines *string, 4 warnings *string, 5 siblings uint64, 6 tallies *Tally",
  Total: "1 name string, 2 per string, 3 window string, 4 since bytes",
  Tally: "1 total Total, 2 start uint64, 3 previous bytes, 4 sum bytes, 5 counted bool",
  PolicyOutline: "1 totals *Total, 2 labels *string",
  Approver: "1 roles *string",
  TotalSetting: "1 tally Tally, 2 holder string",
  Citation: "1 role string, 2 name string, 3 id bytes",
  Failure: "1 rule string, 2 reason string, 3 cause string",
  Outcome: "1 status string, 2 stepKind string, 3 resolved bool, 4 stepName string",
  Refusal: "1 candidate Core, 2 failures *Failure, 3 approvable bool",
  Delegation: "1 to string, 2 actor string, 3 scope *string, 4 expires uint64",
  Status: "1 status string",
  Mutation: "1 field string, 2 prior bytes, 3 policy bytes",
  Transition: "1 source string, 2 destination string",
  Census: "1 root bytes, 2 size uint64",
  Grant: "1 expires uint64",
  Verification: "1 status string, 2 evidence *string",
  Envelope: "1 depth uint64, 2 zones *string, 3 partitions *string, 4 labels *string, 5 history bytes",
};
const DEFAULTS = { bytes: EMPTY, string: "", uint32: 0n, uint64: 0n, bool: false };
const NUMBER_BITS = { uint32: 32n, uint64: 64n, bool: 7n };
const MAX_DEPTH = 16;
const MAX_MESSAGES = 2000000;
const MAX_FIELDS = 8000000;

function fieldsOf(text) {
  const declared = [...text.matchAll(/(\d+) (\w+) ([*|]?)(\w+)/g)];
  return new Map(declared.map(([, number, name, mark, type]) => [BigInt(number), { name, mark, type }]));
}
const FIELDS = Object.fromEntries(Object.entries(MESSAGES).map(([name, text]) => [name, fieldsOf(text)]));

class Reader {
  constructor(bytes) {
    this.bytes = bytes;
    this.at = 0;
  }

  get done() {
    return this.at === this.bytes.length;
  }

  take(length) {
    need(length <= this.bytes.length - this.at, "malformed", "the input is cut short");
    return this.bytes.subarray(this.at, (this.at += Number(length)));
  }

  varint() {
    let value = 0n;
    for (let shift = 0n; ; shift += 7n) {
      need(!this.done, "malformed", "the input is cut short");
      const byte = this.bytes[this.at++];
      value |= BigInt(byte & 0x7f) << shift;
      need(shift < 70n && value < 2n ** 64n, "malformed", "a number is too large");
      need(byte !== 0 || shift === 0n, "malformed", "a number is padded");
      if (byte < 0x80) return value;
    }
  }
}

function readValue(reader, { name, mark, type }, depth) {
  if (type in NUMBER_BITS) {
    const number = reader.varint();
    need(number > 0n && number >> NUMBER_BITS[type] === 0n, "malformed", `${name} is 0 or too large`);
    return type === "bool" ? true : number;
  }
  const bytes = reader.take(reader.varint());
  if (type in FIELDS) return parse(type, bytes, depth + 1);
  need(bytes.length > 0 || mark !== "", "malformed", `${name} spells out its default`);
  return type === "string" ? utf8(bytes, "malformed") : bytes;
}

function count(type, bytes, totals, depth) {
  for (const reader = new Reader(bytes); !reader.done; ) {
    const [tag, number] = [reader.varint(), reader.varint()];
    const inner = FIELDS[type].get(tag >> 3n)?.type;
    totals.fields += 1;
    totals.messages += inner in FIELDS;
    need(totals.fields <= MAX_FIELDS && totals.messages <= MAX_MESSAGES && depth <= MAX_DEPTH, "malformed", "a message has too many parts");
    if ((tag & 7n) !== 2n || number === 0n) continue;
    const value = reader.take(number);
    if (inner in FIELDS) count(inner, value, totals, depth + 1);
  }
}

/** The message as an object. `which` names the member of its oneof; an absent message is null. */
function decode(type, bytes) {
  // A field takes at least two bytes, so a shorter string cannot pass a limit.
  if (bytes.length > 2 * MAX_MESSAGES) count(type, bytes, { fields: 0, messages: 0 }, 0);
  return parse(type, bytes, 0);
}

function parse(type, bytes, depth) {
  need(depth <= MAX_DEPTH, "malformed", "messages are nested too deep");
  const message = { which: null };
  for (const field of FIELDS[type].values()) {
    message[field.name] = field.mark === "*" ? [] : (DEFAULTS[field.type] ?? null);
  }
  const seen = new Set();
  for (const reader = new Reader(bytes); !reader.done; ) {
    const tag = reader.varint();
    const field = FIELDS[type].get(tag >> 3n);
    need(field, "malformed", `${type} has an unknown field`);
    need((tag & 7n) === (field.type in NUMBER_BITS ? 0n : 2n), "malformed", "wrong wire type");
    const value = readValue(reader, field, depth);
    if (field.mark === "*") {
      message[field.name].push(value);
      continue;
    }
    const slot = field.mark || field.name;
    need(!seen.has(slot), "malformed", `${type} has ${field.name} twice, or two members of its oneof`);
    seen.add(slot);
    message[field.name] = value;
    if (field.mark === "|") message.which = field.name;
  }
  return message;
}

module.exports = { Reader, decode };
