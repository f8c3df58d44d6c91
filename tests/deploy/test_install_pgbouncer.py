"""The installer takes its libraries' names from apt, since each Debian release has its own."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

INSTALLER = Path(__file__).parents[2] / ".ci/install-pgbouncer"
APT_GET = """#!/bin/sh
case $1 in
  install) printf 'Inst %s (1 Debian:13)\\n' libcares2 libevent-2.1-7t64 ssl-cert pgbouncer ;;
  download) shift 2; for name; do : > "$name.deb"; done ;;
esac
"""
DPKG_DEB = '#!/bin/sh\n: > "$2.unpacked"\n'


@pytest.mark.skipif(os.name != "posix", reason="a shell script")
def test_it_unpacks_the_libraries_that_apt_names(tmp_path):
    tools = tmp_path / ".ci"
    tools.mkdir()
    for name in ("bash", "awk", "dirname", "mkdir", "rm"):
        (tools / name).symlink_to(shutil.which(name))
    for name, script in {"apt-get": APT_GET, "dpkg-deb": DPKG_DEB}.items():
        (tools / name).write_text(script)
        (tools / name).chmod(0o755)
    subprocess.run(["bash", shutil.copy(INSTALLER, tools)], env={"PATH": str(tools)}, check=True)
    unpacked = {one.name for one in (tmp_path / "build/pgbouncer").iterdir()}
    wanted = ("pgbouncer", "libcares2", "libevent-2.1-7t64")
    assert unpacked == {f"{name}.deb.unpacked" for name in wanted}
