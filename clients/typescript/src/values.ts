/** A program's values as fields. An argument is copied exactly or refused. A result never is. */

import { types } from "node:util";
import { FednodeError, invalid } from "./errors.js";
import { Decimal, type Json } from "./json.js";
import type { Fields } from "./node.js";

const MOST_LEVELS = 190;
// Parts that are held twice count twice, so that a small value cannot take for ever.
const MOST_PARTS = 4_000_000;

/** Shares nothing with `given`, so what is judged cannot change. Undefined keys are left out. */
export function exactFields(given: unknown): Fields {
  if (!isPlainObject(given)) {
    throw invalid(`fields are a plain object, as in { amount: 900 }, not ${typeName(given)}`);
  }
  const refuse = (name: string) => (fault: string) => {
    throw new FednodeError(
      "unencodable-field",
      `${name} cannot be judged exactly: it holds ${fault}`,
      "Pass plain data, a bigint or a Decimal, and keep other objects in a closure.",
    );
  };
  const copies = new Copier(refuse("an argument"))
    .members(given)
    .map(([name, value]) => [name, new Copier(refuse(`the argument "${name}"`)).field(value)]);
  return Object.fromEntries(copies);
}

/** Never throws, since the effect has happened. */
export function nearestForm(value: unknown): { form: Fields[string]; isExact: boolean } {
  let isExact = true;
  try {
    const form = new Copier(() => {
      isExact = false;
    }).field(value);
    return { form, isExact };
  } catch {
    return { form: "<a value that cannot be read>", isExact: false };
  }
}

export function isPlainObject(value: unknown): value is object {
  if (typeof value !== "object" || value === null || types.isProxy(value)) return false;
  const prototype = Object.getPrototypeOf(value);
  // Not by identity: a test runner may give each file an `Object` of its own.
  return prototype === null || (!Object.getPrototypeOf(prototype) && typeName(value) === "Object");
}

export function typeName(value: unknown): string {
  if (typeof value !== "object") return typeof value;
  if (value === null) return "null";
  if (types.isProxy(value)) return "Proxy";
  return String(Object.getPrototypeOf(value)?.constructor?.name || "object");
}

class Copier {
  /** Told of each part that JSON cannot hold, never with its value. If it returns, we go on. */
  readonly #inexact: (fault: string) => void;
  readonly #enclosing = new Set<object>();
  #parts = 0;

  constructor(inexact: (fault: string) => void) {
    this.#inexact = inexact;
  }

  field(value: unknown): Fields[string] {
    if (!types.isUint8Array(value)) return this.#copy(value);
    return Buffer.isBuffer(value) ? Buffer.from(value) : new Uint8Array(value);
  }

  /** No getter runs, since it could give another value the next time. */
  members(value: object): [string, unknown][] {
    const members: [string, unknown][] = [];
    for (const key of Reflect.ownKeys(value)) {
      const property = Object.getOwnPropertyDescriptor(value, key);
      if (typeof key === "symbol" || !property?.enumerable) {
        if (key !== "length" || !Array.isArray(value)) this.#inexact("a symbol or a hidden key");
      } else if (!("value" in property)) members.push([key, this.#standIn("a getter")]);
      else if (property.value !== undefined) members.push([key, property.value]);
    }
    return members;
  }

  #copy(value: unknown): Json {
    if (++this.#parts > MOST_PARTS) {
      this.#inexact("too many parts");
      throw new RangeError("too many parts");
    }
    if (typeof value === "number")
      return Number.isFinite(value) ? value : this.#standIn(`${value}`);
    if (typeof value === "string" || typeof value === "boolean") return value;
    if (value === null || typeof value === "bigint") return value;
    if (typeof value !== "object") return this.#standIn(value ? `a ${typeof value}` : "undefined");
    if (value instanceof Decimal) return new Decimal(value.text);
    if (this.#enclosing.has(value)) return this.#standIn("itself");
    if (this.#enclosing.size >= MOST_LEVELS) return this.#standIn("too many levels");
    this.#enclosing.add(value);
    const copy = this.#container(value);
    this.#enclosing.delete(value);
    return copy;
  }

  #container(value: object): Json {
    const isArray = Array.isArray(value);
    const isPlain = isArray ? typeName(value) === "Array" : isPlainObject(value);
    if (!isPlain) this.#inexact(`an instance of ${typeName(value)}`);
    if (types.isMap(value) || types.isSet(value)) return this.#copy([...value]);
    if (types.isUint8Array(value)) return Buffer.from(value).toString("base64");
    if (types.isNativeError(value)) return `${value.name}: ${value.message}`;
    const toJSON = isPlain
      ? Object.getOwnPropertyDescriptor(value, "toJSON")?.value
      : Reflect.get(value, "toJSON");
    if (typeof toJSON === "function") {
      this.#inexact("a toJSON method");
      // A class may use it to keep its secrets out of every record.
      return this.#copy(toJSON.call(value));
    }
    const members = this.members(value);
    if (!isArray) return Object.fromEntries(members.map(([key, one]) => [key, this.#copy(one)]));
    if (members.length === value.length && members.every(([key], at) => key === `${at}`)) {
      return members.map(([, one]) => this.#copy(one));
    }
    this.#inexact("an array with undefined, a hole or a named key");
    // Filling millions of holes would take seconds, and end in the same way.
    if (value.length > MOST_PARTS) this.#parts = MOST_PARTS;
    const byKey = new Map(members);
    return Array.from({ length: value.length }, (_, at) => this.#copy(byKey.get(`${at}`) ?? null));
  }

  #standIn(fault: string): string {
    this.#inexact(fault);
    return `<${fault}>`;
  }
}
