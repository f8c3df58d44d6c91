from tests.support.sites import bank, embedded, lineage, run, served, site  # noqa: F401
