from tests.support.audited import audit  # noqa: F401
from tests.support.sites import bank, embedded, lineage, run, served, site  # noqa: F401
