import fcntl

import pytest

from tests.typescript.packages import CLIENT, EXAMPLE, run


@pytest.fixture(scope="session", autouse=True)
def built():
    """Once for all of pytest's workers, so that none reads a file that another is writing."""
    if not all((package / "node_modules/.bin/tsc").exists() for package in (CLIENT, EXAMPLE)):
        pytest.skip("needs Node.js 20 and npm's packages: run .ci/install-typescript")
    sources = [*CLIENT.glob("src/*"), *CLIENT.glob("test/*"), *EXAMPLE.glob("*.ts")]
    stamp = CLIENT / "build/.built"
    with (CLIENT / "package.json").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.stat().st_mtime < max(
            one.stat().st_mtime for one in sources
        ):
            # `make lint-typescript` checks the types.
            for project in (CLIENT, CLIENT / "test", EXAMPLE):
                run(CLIENT / "node_modules/.bin/tsc", "--noCheck", cwd=project)
            stamp.touch()
