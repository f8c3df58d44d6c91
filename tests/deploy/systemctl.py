"""Stands in for systemctl on a test host: runs the unit's command, with none of its sandbox."""

import os
import shutil
import subprocess
import sys
from pathlib import Path


def start(name):
    lines = Path(f"/etc/systemd/system/{name}.service").read_text().splitlines()
    settings = [line.partition("=")[::2] for line in lines]
    unit, credentials = dict(settings), Path("/var/lib/credentials")
    credential, _, source = unit["LoadCredential"].partition(":")
    credentials.mkdir()
    shutil.copy(source, credentials / credential)
    shutil.chown(credentials / credential, unit["User"])
    variables = (value for key, value in settings if key == "Environment")
    with open(f"/var/log/{name}.log", "wb") as log:
        subprocess.Popen(
            unit["ExecStart"].split(),
            env=dict(one.split("=", 1) for one in variables)
            | {"CREDENTIALS_DIRECTORY": str(credentials)},
            user=unit["User"],
            group=unit["Group"],
            extra_groups=[],
            umask=int(unit["UMask"], 8),
            cwd=os.sep,
            stdout=log,
            stderr=log,
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["enable", "--now", name]:
            start(name)
        case other if other != ["daemon-reload"]:
            sys.exit(f"no stand-in for systemctl {other}")
