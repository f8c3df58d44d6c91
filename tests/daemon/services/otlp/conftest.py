"""One peer, set up and served by the commands of the page on receiving traces."""

from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

import fednode
from tests.support.operations import served
from tests.support.ports import free_address
from tests.support.web_callers import WebCaller
from tests.test_docs import BLOCK, page, run_line


@pytest.fixture(scope="session")
def documented(tmp_path_factory):
    folder, grpc, metrics = tmp_path_factory.mktemp("receiving"), free_address(), free_address()
    text = page("how-to/agents/receive-traces", "Over HTTP", "Over gRPC")
    blocks = [code for _, _, code in BLOCK.findall(text.replace("127.0.0.1:4317", grpc))]
    commands, over_http, table, over_grpc = blocks
    *preparing, serve = commands.splitlines()
    assert serve == "fednode serve -C bank &"
    for line in preparing:
        run_line(line, folder, None)
    with (folder / "bank/fednode.toml").open("a") as settings:
        settings.write(table)
    with ExitStack() as stack:
        stack.enter_context(served(folder / "bank", metrics_listen=metrics))
        yield SimpleNamespace(
            folder=folder,
            metrics=metrics,
            over_http=over_http,
            over_grpc=over_http + over_grpc,
            caller=WebCaller(folder / "tracer.token"),
            peer=stack.enter_context(closing(fednode.connect(folder / "bank"))),
        )
    assert "ERROR" not in (folder / "bank/serve.log").read_text()
