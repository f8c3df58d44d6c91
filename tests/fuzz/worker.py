"""Fuzzes one target: python -m tests.fuzz.worker TARGET CORPUS [libFuzzer's flags]."""

import hashlib
import sys
from pathlib import Path
from random import Random

import atheris


def main():
    name, corpus, *flags = sys.argv[1:]
    with atheris.instrument_imports(include=["fednode"]):
        import fednode.proof.verifier  # noqa: F401 - `fednode.verify` would load it too late
        from tests.fuzz.targets import TARGETS

    target = TARGETS[name]
    for seed in target.seeds():
        (Path(corpus) / hashlib.sha256(seed).hexdigest()).write_bytes(seed)

    def mutate(data, most, seed):
        def alter(part):
            return atheris.Mutate(part, len(part) + 64)

        return target.mutate(data, Random(seed), alter)[:most]

    atheris.Setup([sys.argv[0], corpus, *flags], target.run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
