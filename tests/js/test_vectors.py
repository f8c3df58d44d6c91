"""Both implementations give the published output of every test vector."""

import json

import pytest

from tests.js.vectors import COMPUTE, FOLDER, output_of

VECTORS = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}


@pytest.fixture(scope="module")
def from_javascript(node):
    return node("vectors.js", FOLDER)[1]


def test_every_file_is_checked():
    assert VECTORS.keys() == COMPUTE.keys()


@pytest.mark.parametrize("kind", VECTORS)
def test_fednode(kind):
    for case in VECTORS[kind]:
        assert output_of(kind, case["input"]) == case["output"], case["name"]


@pytest.mark.parametrize("kind", VECTORS)
def test_javascript(kind, from_javascript):
    for case, output in zip(VECTORS[kind], from_javascript[kind], strict=True):
        assert output == case["output"], case["name"]
