import pytest

from tests.sdk.audited import Audit
from tests.support.sites import bank, embedded, lineage, run, served, site  # noqa: F401


@pytest.fixture
def audit(site, tmp_path):  # noqa: F811
    return Audit(site, tmp_path)
