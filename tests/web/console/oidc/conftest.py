"""One scripted provider, which each test finds as new."""

import pytest

from tests.support.identity_providers import scripted_provider


@pytest.fixture(scope="session")
def running_provider():
    with scripted_provider() as provider:
        yield provider


@pytest.fixture
def scripted(running_provider):
    running_provider.reset()
    return running_provider
