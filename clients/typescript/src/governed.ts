import { types } from "node:util";
import { currentRun } from "./ambient.js";
import { invalid } from "./errors.js";
import type { StepKind, StepOptions } from "./run.js";
import type { Step } from "./step.js";
import { exactFields } from "./values.js";

export interface GovernedOptions extends StepOptions {
  /** The default is "tool". */
  kind?: StepKind;
  /** The default is the function's own, which a minifier may change. */
  name?: string;
}

type Arguments = [] | [fields?: object];
type Governed<T> =
  T extends AsyncGenerator<infer Item> ? AsyncGenerator<Item, void> : Promise<Awaited<T>>;

/**
 * Makes each call a step of the enclosing run. The function takes one object, whose keys are the
 * step's fields, and is given a copy of it. Outside a run it throws `no-run`, and does not run.
 */
export function governed<A extends Arguments, T>(
  work: (this: undefined, ...given: A) => T,
  options: GovernedOptions = {},
): (...given: A) => Governed<T> {
  const { kind = "tool", name = work?.name, ...rest } = options;
  if (typeof work !== "function" || !name) {
    throw invalid("expected a function with a name", 'Name it, or pass { name: "wire" }.');
  }
  if (types.isGeneratorFunction(work) && !isAsyncGenerator(work)) {
    throw invalid(`${name} is a generator, and only an async one can be governed`);
  }
  const call = (method: "step" | "stream", given: A) => {
    if (given.length > 1) throw invalid(`${name} takes one object, so that all of it is judged`);
    const [fields] = given;
    const onCopy = (step: Step<object>): never =>
      Reflect.apply(work, undefined, fields === undefined ? [] : [step.fields]) as never;
    // A copy, so that the caller may go on to change its own.
    return currentRun()[method](
      kind,
      name,
      exactFields(fields === undefined ? {} : fields),
      onCopy,
      rest,
    );
  };
  const wrapper = isAsyncGenerator(work)
    ? (...given: A) => call("stream", given)
    : async (...given: A) => call("step", given);
  return Object.defineProperty(wrapper, "name", { value: name }) as (...given: A) => Governed<T>;
}

/** True also of one that was bound. */
export function isAsyncGenerator(work: object): boolean {
  return Object.prototype.toString.call(work) === "[object AsyncGeneratorFunction]";
}
