import { existsSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { FednodeError } from "./errors.js";

export interface Token {
  partition: string;
  url: URL;
  certificate: string;
  secret: string;
}

const MOST_BYTES = 2 ** 20;
const NEW_TOKEN = "Ask the peer's operator for a file from `fednode token create`.";

/** No error quotes the file or has a cause, since either could show the secret. */
export function readToken(where: string): Token {
  const path = tokenPath(where);
  const bad = (fault: string, remedy = NEW_TOKEN) =>
    new FednodeError("bad-file", `${path} ${fault}`, remedy);
  let file: Record<string, unknown>;
  try {
    if (statSync(path).size > MOST_BYTES) throw new RangeError();
    file = { ...JSON.parse(new TextDecoder().decode(readFileSync(path))) };
  } catch (error) {
    const { code } = error as NodeJS.ErrnoException;
    throw bad(code ? `cannot be read (${code})` : "is not valid JSON, or is too large");
  }
  const { type, partition, secret, url, url_certificate: certificate } = file;
  const isSecret = typeof secret === "string" && /^[!-~]+$/.test(secret);
  if (type !== "fednode-token" || typeof partition !== "string" || !isSecret) {
    throw bad("is not a token file");
  }
  const isHttps = typeof url === "string" && url.startsWith("https://") && URL.canParse(url);
  if (!isHttps || typeof certificate !== "string" || !certificate) {
    throw bad(
      "has no HTTPS address and certificate for the JSON API",
      file.replicas
        ? "Replicas serve none. Run a gateway, and `fednode gateway add` this file."
        : "Have the peer serve the JSON API, and then make a new token.",
    );
  }
  return { partition, url: new URL(url), certificate, secret };
}

function tokenPath(where: string): string {
  if (!existsSync(where)) {
    // A secret, or a token file's text, may have been passed in place of its path.
    const mayBeSecret = /[{"]|[\w-]{40}/.test(where);
    const message = mayBeSecret ? "there is no such file" : `${where} does not exist`;
    const remedy = "Pass the path of a token file, or of a served peer's directory.";
    throw new FednodeError("bad-file", message, remedy);
  }
  if (!statSync(where).isDirectory()) return where;
  if (!existsSync(join(where, "fednode.toml"))) {
    const message = `${where} is not a peer's directory: it has no fednode.toml`;
    throw new FednodeError("not-a-peer", message, "Name the directory that `fednode init` made.");
  }
  const path = join(where, "owner.token");
  if (existsSync(path)) return path;
  const message = `the peer in ${where} is not being served`;
  throw new FednodeError("unreachable", message, `Run \`fednode serve -C ${where}\`.`);
}
