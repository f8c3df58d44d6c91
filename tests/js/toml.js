// The TOML that policies are usually written in: `[[name]]` tables of strings, booleans and decimal integers,
// or only `rule = []`.
const SPACE = String.raw`(?:[ \t\n]|#[^\n]*(?![^\n]))*`;
const END = String.raw`[ \t]*(?:#[^\n]*)?(?:\n|$)`;
const VALUE = String.raw`"""(?:\\[^]|[^\\])*?"{3,5}|'''[^]*?'{3,5}|"(?:\\.|[^\\"\n])*"|'[^'\n]*'|true|false|0|[1-9](?:_?\d)*`;
const LINE = new RegExp(String.raw`${SPACE}(?:\[\[[ \t]*(\w+)[ \t]*\]\]${END}|(\w+)[ \t]*=[ \t]*(${VALUE})${END}|$)`, "y");
const NO_RULES = new RegExp(String.raw`^${SPACE}rule[ \t]*=[ \t]*\[[ \t]*\]${SPACE}$`);
const ESCAPES = { b: "\b", t: "\t", n: "\n", f: "\f", r: "\r", '"': '"', "\\": "\\" };

function unescaped(text) {
  let isSound = true;
  const plain = text.replace(/\\(?:u([\da-fA-F]{4})|U([\da-fA-F]{8})|([ \t]*\n[ \t\n]*)|([^]))/g, (_, short, long, fold, letter) => {
    const point = parseInt(short ?? long ?? "0", 16);
    isSound &&= point < 0x110000 && point >> 11 !== 0x1b && (!letter || letter in ESCAPES);
    if (fold || !isSound) return "";
    return letter ? ESCAPES[letter] : String.fromCodePoint(point);
  });
  return isSound ? plain : null;
}

function valueOf(token) {
  if (!/^["']/.test(token)) return JSON.parse(token.replaceAll("_", ""));
  const text = /^("""|''')/.test(token) ? token.slice(3, -3).replace(/^\n/, "") : token.slice(1, -1);
  return token[0] === "'" ? text : unescaped(text);
}

/** Each name's tables, by the name's first appearance. It is null for any other text, TOML or not. */
function readTables(source) {
  const text = source.replace(/^\ufeff/, "").replaceAll("\r\n", "\n");
  if (/[\0-\b\v-\x1f\x7f]/.test(text)) return null;
  const tables = new Map();
  if (NO_RULES.test(text)) return tables;
  let table = null;
  for (LINE.lastIndex = 0; LINE.lastIndex < text.length; ) {
    const [line, name, key, token] = LINE.exec(text) ?? [];
    if (line === undefined) return null;
    if (name) tables.set(name, [...(tables.get(name) ?? []), (table = {})]);
    if (!key) continue;
    const value = valueOf(token);
    if (!table || key in table || value === null) return null;
    table[key] = value;
  }
  return tables;
}

module.exports = { readTables };
