// "The report's time" in docs/formats/bundle.md. Times are in microseconds, and null is no time.
const { YEAR_10000 } = require("./header");
const { periodsOf } = require("./periods");

const SECOND = 1000000n;
const earliest = (times) => (times.length ? times.reduce((a, b) => (a < b ? a : b)) : null);

function timeOf({ isAnchor, leaves, own, quorate }) {
  if (isAnchor && own.quorate && !own.cosigned) return leaves.at(-1).core.time;
  return earliest((isAnchor ? [own] : quorate).filter(({ asOf }) => asOf !== null).map(({ asOf }) => asOf * SECOND));
}

/** The times of a log's witnessed anchors: the earliest that contains this entry, and all that are `before` it. */
function anchorsAround(sections, origin, index) {
  const anchors = sections.filter(({ head, isAnchor, witnessed }) => isAnchor && witnessed && head.origin === origin);
  const times = (fits) => anchors.filter(({ head }) => fits(head.size)).map(timeOf).filter((time) => time !== null);
  return { before: times((size) => size <= index), containing: earliest(times((size) => size > index)) };
}

/** In ISO 8601, to the microsecond. */
function reportedTime(sections) {
  const openings = new Set(periodsOf(sections).map(([opening]) => opening));
  const anchors = sections.filter((section) => section.isAnchor && !openings.has(section));
  const times = (anchors.length ? anchors : sections).filter(({ witnessed }) => witnessed).map(timeOf);
  if (!times.length || times.includes(null)) return null;
  const time = earliest([...times, YEAR_10000 - 1n]);
  return new Date(Number(time / 1000n)).toISOString().replace("Z", `${String(time % 1000n).padStart(3, "0")}Z`);
}

module.exports = { SECOND, anchorsAround, reportedTime };
