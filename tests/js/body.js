// Field and body commitments: docs/formats/node.md, "Body".
const { hash, isSortedSet, label, need, sized, u32, utf8 } = require("./bytes");

const RAW = 1n;
const REPR = 2n;
const check = (condition, message) => need(condition, "field", message);

const fieldCommitment = (algorithm, { salt, name, encoding, value }) =>
  hash(algorithm, label("field"), salt, sized(name), [Number(encoding)], value);

function bodyCommitment(algorithm, { nonce, fields }) {
  const parts = fields.flatMap((field) => [
    sized(field.name),
    field.commitment.length ? field.commitment : fieldCommitment(algorithm, field),
  ]);
  return hash(algorithm, label("body"), nonce, u32(fields.length), ...parts);
}

/** JSON.parse checks the grammar. It knows no NaN and allows repeated keys, so those are done first. */
function checkJson(text) {
  const open = [];
  const tokens = /("[^"\\]*(?:\\.[^"\\]*)*")([ \t\r\n]*:)?|NaN|-?Infinity|[[\]{}]|-?\d[\d.eE+-]*/g;
  try {
    return JSON.parse(text.replace(tokens, (token, string, colon) => {
      if (colon) {
        const key = JSON.parse(string);
        check(open.length > 0 && !open.at(-1).has(key), "a value repeats a key");
        open.at(-1).add(key);
      }
      if (token === "[" || token === "{") check(open.push(new Set()) <= 200, "a value is nested too deep");
      if (token === "]" || token === "}") open.pop();
      check(!/^-?\d{4301,}$/.test(token), "an integer is too long");
      return /^(NaN|-?Infinity)$/.test(token) ? "null" : token;
    }));
  } catch (error) {
    check(!(error instanceof SyntaxError), "a value is not JSON");
    throw error;
  }
}

const isOpen = (field) => field?.commitment.length === 0;
const valueOf = ({ encoding, value }) => (encoding === RAW ? value : checkJson(value.toString()));

function checkBody({ algorithm, core }, body) {
  const saltLength = core.body.length / 2;
  const names = body.fields.map(({ name }) => name);
  check(body.nonce.length === saltLength, "the nonce has the wrong length");
  check(names.length <= 4096 && isSortedSet(["", ...names]), "the names are no sorted set");
  for (const { commitment, encoding, salt, value } of body.fields) {
    const withheld = commitment.length === core.body.length && !salt.length && !encoding && !value.length;
    const open = commitment.length === 0 && salt.length === saltLength && encoding <= REPR;
    check(withheld || open, "a field is neither open nor withheld");
  }
  check(bodyCommitment(algorithm, body).equals(core.body), "the body does not open its commitment");
  for (const { encoding, value } of body.fields.filter((field) => isOpen(field) && field.encoding !== RAW)) {
    const decoded = checkJson(utf8(value, "field"));
    check(encoding !== REPR || typeof decoded === "string", "a repr is no string");
  }
}

module.exports = { bodyCommitment, checkBody, fieldCommitment, isOpen, valueOf };
