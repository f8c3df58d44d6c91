// Loaded first into npm's programs: their servers listen on loopback only, and the conformance
// suite starts on Node 20, which lacks an `fs.globSync` that it imports and does not use here.
import { register } from "node:module";
import { Server } from "node:net";

const listen = Server.prototype.listen;
Server.prototype.listen = function (port, ...rest) {
  return listen.call(this, Number(port), "127.0.0.1", ...rest.filter((one) => one?.call));
};

const moduleOf = (source) => `data:text/javascript,${encodeURIComponent(source)}`;
const withGlob = moduleOf('export * from "node:fs"; export const globSync = undefined;');
if (process.argv[1].includes("conformance")) {
  register(
    moduleOf(`export const resolve = (name, context, next) =>
      next(name === "fs" && context.parentURL.includes("protocol/conformance/")
        ? ${JSON.stringify(withGlob)} : name, context);`),
  );
}
