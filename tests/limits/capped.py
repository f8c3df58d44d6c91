"""A server that runs each function it is sent in a fork, with 1 GiB of address space.

It imports fednode once, so that a case costs a fork and no more.
"""

import gc
import os
import pickle
import resource
import signal
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import fednode.sdk.peer
from fednode.admission.engines.cel.engine import compile_cel
from fednode.cli.main import main
from fednode.v1.bundle_pb2 import Record

MIB = 2**20
MEMORY_BYTES = 1024 * MIB
# Only a hang comes near these.
CPU_SECONDS = 60
WALL_SECONDS = 300
PRELOADED = [f"tests.limits.{path.stem}" for path in Path(__file__).parent.glob("test_*.py")]
PRELOADED.remove("tests.limits.test_served")


def cli(*arguments):
    sys.argv = ["fednode", *map(str, arguments)]
    main()


def starved(function, *arguments):
    """Leaves it 96 MiB more than it has, since filling the whole cap takes seconds."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 96 * MIB,) * 2)
    function(*arguments)


def endless(name, start, repeated):
    """Makes a named pipe that never ends."""

    def pour():
        with suppress(BrokenPipeError), open(name, "wb") as pipe:
            pipe.write(start)
            while True:
                pipe.write(repeated)

    os.mkfifo(name)
    threading.Thread(target=pour, daemon=True).start()
    return name


def sized(tag, content):
    """A length-delimited protobuf field, spelt out so that its content is never parsed here."""
    return bytes([tag]) + Record(manifest=content).SerializeToString()[1:]


def sparse(name, start=b""):
    """Makes a file of 64 GiB that takes no room."""
    Path(name).write_bytes(start)
    os.truncate(name, 2**36)
    return name


def _run(request):
    """Returns an exit code."""
    try:
        folder, call = request
        os.chdir(folder)
        output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        for descriptor in 1, 2:
            os.dup2(output, descriptor)
        function, arguments = pickle.loads(call)
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.alarm(WALL_SECONDS)
        function(*arguments)
    except SystemExit as leaving:
        return leaving.code or 0
    except fednode.FednodeError as error:
        print(error.render())
        return 2
    except BaseException:
        traceback.print_exc()
        return 70
    finally:
        sys.stdout.flush()
    return 0


def serve():
    # What the cases would otherwise each load or build for themselves.
    for name in PRELOADED:
        import_module(name)
    compile_cel("true")
    gc.freeze()
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        if (child := os.fork()) == 0:
            os._exit(_run(request))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
