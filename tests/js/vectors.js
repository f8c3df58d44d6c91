// Prints, for each file of docs/formats/vectors, what this implementation makes of each case's input.
const fs = require("node:fs");
const path = require("node:path");
const { bodyCommitment, fieldCommitment } = require("./body");
const { EMPTY, Refused, hex } = require("./bytes");
const { directory } = require("./census");
const { envelopeOf } = require("./envelope");
const { parseHeader } = require("./header");
const { cosignedAt, parseHead, parseKey, signedBy } = require("./note");
const { consistent, includes, rootOf } = require("./tree");
const { verify } = require("./verify");

const bytes = (text) => Buffer.from(text, "hex");
const tree = ({ size, root }) => ({ size: BigInt(size), root: bytes(root) });
const header = (text) => parseHeader(bytes(text));

const COMPUTE = {
  bodies({ algorithm, nonce, fields }) {
    const opened = fields.map((field) => ({ ...field, salt: bytes(field.salt), value: bytes(field.value), commitment: EMPTY }));
    return {
      fields: opened.map((field) => hex(fieldCommitment(algorithm, field))),
      body: hex(bodyCommitment(algorithm, { nonce: bytes(nonce), fields: opened })),
    };
  },
  headers: (input) => header(input.header).ref,
  envelopes(input) {
    const envelope = envelopeOf(header(input.header), input.parents.map(header));
    return { ...envelope, depth: Number(envelope.depth), history: hex(envelope.history) };
  },
  roots: ({ entries }) => hex(rootOf(entries.map(bytes))),
  inclusions: ({ head, entries, hashes }) =>
    includes(tree(head), entries.map(({ index, id }) => ({ index: BigInt(index), id: bytes(id) })), hashes.map(bytes)),
  consistencies: ({ earlier, later, hashes }) => consistent(tree(earlier), tree(later), hashes.map(bytes)),
  censuses: ({ partition, runs }) => hex(directory(partition, runs.map((run) => ({ ...run, root: bytes(run.root) })))),
  heads({ note, log_key: logKey, witness_key: witnessKey }) {
    const head = parseHead(Buffer.from(note));
    const time = cosignedAt(head, parseKey(witnessKey, "head"));
    return {
      origin: head.origin, size: Number(head.size), root: hex(head.root),
      signed: signedBy(head, parseKey(logKey, "head"), "head"),
      cosigned_at: time === null ? null : Number(time),
    };
  },
  bundles({ bundle, trust, ...asked }, folder) {
    const report = verify(Buffer.from(bundle, "base64"), fs.readFileSync(path.join(folder, trust)), asked);
    const codes = [...new Set(report.findings.map(({ code }) => code))].sort();
    return { verdict: report.verdict, codes, nodes: Object.keys(report.nodes).sort(), runs: report.runs };
  },
};

function outputs(name, folder) {
  return JSON.parse(fs.readFileSync(path.join(folder, `${name}.json`))).map(({ input }) => {
    try {
      return COMPUTE[name](input, folder);
    } catch (error) {
      if (error instanceof Refused) return null;
      throw error;
    }
  });
}

console.log(JSON.stringify(Object.fromEntries(Object.keys(COMPUTE).map((name) => [name, outputs(name, process.argv[2])]))));
