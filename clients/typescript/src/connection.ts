/** Requests to the JSON API. Anything but the expected answer is an error. */

import { Agent, request } from "node:https";
import { resolve } from "node:path";
import { buffer } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { checkOptions, secondsOf } from "./checks.js";
import { FednodeError, type RefusalBody, Refused } from "./errors.js";
import { type JsonObject, readJson, writeJson } from "./json.js";
import { hasRef, isObject } from "./node.js";
import { readToken, type Token } from "./token.js";

/** All in seconds. */
export interface ConnectOptions {
  /** For one answer. The default is 60. */
  timeout?: number;
  /** How long a request is resent while the peer is away or overloaded. The default is 2. */
  retryFor?: number;
  /** The same for an outcome, whose effect has happened. The default is 60. */
  recordFor?: number;
}

interface Call<T> {
  path: string;
  /** With a body it is a POST. */
  body?: JsonObject;
  /** Undefined if the answer is not of the right form. */
  read: (answer: JsonObject) => T | undefined;
  /** It has no key, so it is sent again only if it surely had no effect. */
  once?: boolean;
  isOutcome?: boolean;
  /** Of a good answer, if not 201 for a POST and 200 for a GET. */
  status?: number;
  /** For how many seconds the peer may hold it. */
  held?: number;
  signal?: AbortSignal | undefined;
}

interface Answer {
  status: number;
  bytes: Uint8Array;
}

const MOST_TIMER_MS = 2 ** 31 - 1;

export class Connection {
  readonly #where: string;
  readonly #seconds: Required<ConnectOptions>;
  // The program's global agent may have a proxy, or trust other certificates.
  readonly #agent = new Agent({ keepAlive: true, timeout: 4000 });
  #token: Token;
  #isClosed = false;

  constructor(where: string, options: ConnectOptions) {
    checkOptions(options, ["timeout", "retryFor", "recordFor"]);
    this.#seconds = {
      timeout: secondsOf("timeout", options.timeout ?? 60),
      retryFor: secondsOf("retryFor", options.retryFor ?? 2),
      recordFor: secondsOf("recordFor", options.recordFor ?? Math.max(60, options.retryFor ?? 0)),
    };
    this.#token = readToken(where);
    this.#where = resolve(where);
  }

  get partition(): string {
    return this.#token.partition;
  }

  /** Steps that are running still get their outcomes. Idle sockets close by themselves. */
  close(): void {
    this.#isClosed = true;
  }

  async call<T>(call: Call<T>): Promise<T> {
    if (this.#isClosed && !call.isOutcome) {
      throw new FednodeError("closed", "this connection is closed", "Call `connect` again.");
    }
    const body = call.body && Buffer.from(writeJson(call.body));
    const seconds = call.isOutcome ? this.#seconds.recordFor : this.#seconds.retryFor;
    let deadline: number | undefined;
    for (let pause = 25; ; pause = Math.min(2 * pause, 1000)) {
      call.signal?.throwIfAborted();
      const token = this.#token;
      const answer = await this.#exchange(token, call, body).catch(codeOf);
      if (typeof answer !== "string" && answer.status === (call.status ?? (body ? 201 : 200))) {
        const value = call.read(parsed(answer));
        if (value !== undefined) return value;
      }
      if (!body) call.signal?.throwIfAborted();
      // A peer that restarts may write its owner's token anew.
      const isRenewed = (typeof answer === "string" || answer.status === 401) && this.#renew(token);
      deadline ??= performance.now() + 1000 * seconds;
      const isRejected = typeof answer !== "string" && answer.status === 401;
      const mayResend = isRejected ? isRenewed : isPassing(answer, call.once);
      if (!mayResend || performance.now() >= deadline) throw errorFor(answer, token);
      await sleep(pause * (0.5 + Math.random()));
    }
  }

  #exchange<T>(token: Token, call: Call<T>, body: Buffer | undefined): Promise<Answer> {
    const milliseconds = 1000 * (this.#seconds.timeout + (call.held ?? 0));
    let timer: NodeJS.Timeout | undefined;
    return new Promise<Answer>((done, fail) => {
      const sent = request(token.url, {
        method: body ? "POST" : "GET",
        path: token.url.pathname.replace(/\/$/, "") + call.path,
        headers: { authorization: `Bearer ${token.secret}`, "content-type": "application/json" },
        agent: this.#agent,
        ca: token.certificate,
        // Whatever NODE_TLS_REJECT_UNAUTHORIZED says.
        rejectUnauthorized: true,
        // A write is seen through, or its step would be admitted and have no outcome.
        signal: body ? undefined : call.signal,
      });
      timer = setTimeout(
        () => {
          fail({ code: "ETIMEDOUT" });
          sent.destroy();
        },
        Math.min(milliseconds, MOST_TIMER_MS),
      );
      sent.on("error", fail).on("response", (response) => {
        buffer(response).then((bytes) => done({ status: response.statusCode ?? 0, bytes }), fail);
      });
      sent.end(body);
    }).finally(() => clearTimeout(timer));
  }

  #renew(used: Token): boolean {
    try {
      this.#token = readToken(this.#where);
    } catch {
      return false;
    }
    return this.#token.secret !== used.secret;
  }
}

/** Node's own error may hold the request, and so the secret. */
function codeOf(error: { code?: string }): string {
  return error.code ?? "no answer";
}

function isUnpinned(code: string): boolean {
  return /CERT|UNABLE_TO_VERIFY/.test(code);
}

function isPassing(answer: Answer | string, once = false): boolean {
  if (typeof answer !== "string") return answer.status === 429 || (!once && answer.status >= 503);
  return answer === "ECONNREFUSED" || !(once || isUnpinned(answer));
}

function parsed(answer: Answer, secret?: string): JsonObject {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(answer.bytes);
    const value = readJson(secret ? text.replaceAll(secret, "<secret>") : text);
    return isObject(value) ? value : {};
  } catch {
    return {};
  }
}

function errorFor(answer: Answer | string, token: Token): FednodeError {
  const who = `${token.partition} at ${token.url.origin}`;
  if (typeof answer === "string" && isUnpinned(answer)) {
    const message = `${who} did not show a valid certificate that the token file pins (${answer})`;
    return new FednodeError("unpinned-certificate", message, "Ask its operator for a new token.");
  }
  if (typeof answer === "string") {
    const message = `${who} gave no answer (${answer})`;
    return new FednodeError("unreachable", message, "Check that the peer is served, and retry.");
  }
  const body = answer.status >= 400 ? parsed(answer, token.secret) : {};
  const { code, message, remedy } = body;
  if (typeof code !== "string" || typeof message !== "string") {
    const fault = `the answer of ${who} cannot be read (status ${answer.status})`;
    return new FednodeError("malformed", fault, "Check that the token's `url` leads to the peer.");
  }
  if (code === "refused" && hasRef(body)) return new Refused(body as unknown as RefusalBody);
  return new FednodeError(code, message, String(remedy ?? ""));
}
