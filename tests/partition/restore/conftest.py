from tests.support.faults import peers  # noqa: F401
