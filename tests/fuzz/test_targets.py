"""The fuzz targets without atheris, so that they keep up with the product."""

from random import Random

import pytest

from tests.fuzz.mutation import splice
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_are_accepted_and_their_mutants_keep_the_properties(name):
    target, random = TARGETS[name], Random(name)
    seeds = target.seeds()
    for seed in seeds:
        target.check(seed)
    mutants = {
        target.mutate(random.choice(seeds), random, lambda data: splice(data, random))
        for _ in range(40)
    }
    assert len(mutants - set(seeds)) > 20
    for mutant in mutants:
        target.run(mutant)
