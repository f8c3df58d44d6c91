"""Installs each peer under `build/bench/`, once, and leaves fednode's environment as it is."""

from __future__ import annotations

import importlib
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType

from benchmarks.bench import say
from benchmarks.probes import CHECKOUT

HOME = CHECKOUT / "build" / "bench"
_PATIENCE_SECONDS = 600


class Unavailable(Exception):
    """A peer or a tool is not here, and could not be installed."""


def system_program(name: str) -> str:
    if (path := shutil.which(name)) is None:
        raise Unavailable(f"{name} is not on the PATH")
    return path


def from_this_environment(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(f'{error}. Run `pip install -e ".[dev]"`') from error


def python_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError as error:
        raise Unavailable(f"{distribution} is not installed") from error


def from_pypi(module: str, *requirements: str) -> ModuleType:
    """With no dependencies but those named, so that both sides use the same gRPC."""
    folder = _folder(requirements[0])
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", str(folder)]
    _install(folder, [*pip, *requirements])
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(f"{requirements[0]} does not load: {error}") from error


def from_conda_forge(package: str) -> Path:
    """Returns the folder of its programs."""
    folder = _folder(package)
    channel = ["--override-channels", "-c", "conda-forge"]
    _install(folder, ["micromamba", "create", "-y", "-p", str(folder), *channel, package])
    return folder / "bin"


def from_npm(package: str, programs: Path) -> Path:
    """Returns the folder of modules. `programs` holds the node and npm to use."""
    folder = _folder(package)
    path = f"{programs}{os.pathsep}{os.environ.get('PATH', '')}"
    npm = [str(programs / "npm"), "install", "--ignore-scripts", "--prefix", str(folder)]
    _install(folder, [*npm, package], PATH=path)
    return folder / "node_modules"


def from_history(commit: str) -> Path:
    """Returns the folder of that commit's files."""
    folder = _folder(f"fednode-{commit:.7}")
    script = 'mkdir -p "$3" && git -C "$1" archive -o "$3/tar" "$2" && tar -xf "$3/tar" -C "$3"'
    _install(folder, ["sh", "-c", script, "sh", str(CHECKOUT), commit, str(folder)])
    return folder


def _folder(requirement: str) -> Path:
    return HOME / requirement.replace("==", "-").replace("=", "-").replace("@", "-")


def _install(folder: Path, command: list[str], **variables: str) -> None:
    # Written last, so that a half-made folder is made again.
    installed = folder / ".installed"
    if installed.exists():
        return
    system_program(command[0])
    say(f"  installing {folder.name}")
    shutil.rmtree(folder, ignore_errors=True)
    try:
        done = subprocess.run(
            command,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=_PATIENCE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise Unavailable(f"installing {folder.name} took over {error.timeout:.0f} s") from error
    if done.returncode:
        raise Unavailable(f"{folder.name} could not be installed: {done.stderr.strip()[-500:]}")
    installed.touch()
