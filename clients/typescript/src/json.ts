/** JSON text, read and written with every digit of its numbers. */

import { randomUUID } from "node:crypto";
import { invalid } from "./errors.js";

const NUMBER = /^(-?)(0|[1-9]\d*)(?:\.(\d+))?(?:[eE]([+-]?\d+))?$/;

/** A number with more digits than a `number` holds. It is sent as written. */
export class Decimal {
  readonly text: string;

  constructor(text: string) {
    if (typeof text !== "string" || !NUMBER.test(text)) {
      throw invalid('a Decimal is made from the text of a JSON number, such as "0.10"');
    }
    this.text = text;
    Object.freeze(this);
  }

  toString(): string {
    return this.text;
  }

  toJSON(): string {
    return this.text;
  }
}

export type Json = null | boolean | number | bigint | Decimal | string | Json[] | JsonObject;
export type JsonObject = { [key: string]: Json | undefined };

export function writeJson(value: Json): string {
  if (typeof value === "number") return numberText(value);
  if (typeof value === "bigint" || value instanceof Decimal) return String(value);
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map(writeJson).join(",")}]`;
  const members = Object.entries(value).flatMap(([key, part]) =>
    part === undefined ? [] : `${JSON.stringify(key)}:${writeJson(part)}`,
  );
  return `{${members.join(",")}}`;
}

/** Node 20 does not show a reviver a number's text, so long ones cross `JSON.parse` as strings. */
export function readJson(text: string): Json {
  const mark = randomUUID();
  let isInString = false;
  let hasMarks = false;
  const marked = text.replace(/\\.|"|-?\d[\d.eE+-]*/g, (token) => {
    if (token === '"') isInString = !isInString;
    if (isInString || !NUMBER.test(token) || fitsNumber(token)) return token;
    hasMarks = true;
    return `"${mark}${token}"`;
  });
  if (!hasMarks) return JSON.parse(text);
  return JSON.parse(marked, (_, value) => {
    if (typeof value !== "string" || !value.startsWith(mark)) return value;
    const digits = value.slice(mark.length);
    return isInteger(digits) ? BigInt(digits) : new Decimal(digits);
  });
}

function numberText(value: number): string {
  if (Object.is(value, -0)) return "-0.0";
  // Written out, its last digits would be zeros that it does not have.
  const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isRounded ? value.toExponential() : String(value);
}

function isInteger(text: string): boolean {
  return /^-?\d+$/.test(text);
}

function fitsNumber(text: string): boolean {
  const value = Number(text);
  if (isInteger(text)) return Number.isSafeInteger(value);
  return Number.isFinite(value) && magnitude(String(value)) === magnitude(text);
}

/** The same for every spelling of one value. */
function magnitude(text: string): string {
  const [, , whole = "", fraction = "", exponent = "0"] = NUMBER.exec(text) ?? [];
  const digits = (whole + fraction).replace(/^0+/, "");
  let end = digits.length;
  while (digits[end - 1] === "0") end--;
  const point = digits.length - fraction.length + Number(exponent);
  return end ? `${digits.slice(0, end)}e${point}` : "0";
}
