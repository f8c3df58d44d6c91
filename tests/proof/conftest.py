import pytest

from tests.support.logs import Owner
from tests.support.trust import make_federation, make_party


@pytest.fixture(scope="session")
def world():
    vendor = make_party("vendor.example", algorithm="sha3-512")
    return make_federation("bank.example", vendor, "third.example")


@pytest.fixture
def bank(world):
    return Owner(world, "bank.example")


@pytest.fixture
def vendor(world):
    return Owner(world, "vendor.example")
