"""An exporter is told to resend after each failure that is not its own, over gRPC and HTTP."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import httpx
import pytest
import trio
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import SpanExportResult

from fednode.daemon.services.otlp import receiver
from fednode.daemon.services.otlp.holding import Holding
from fednode.daemon.services.otlp.service import services_by_signal
from fednode.peer.directory import init_directory
from fednode.peer.directory_lock import EMBEDDED
from fednode.peer.embedded import Embedded
from fednode.peer.open import OpenPeer
from fednode.sdk.peer import Peer
from fednode.web.lane_endpoint import ServedApi
from fednode.web.otlp import OtlpOverHttp
from tests.daemon.services.otlp.test_receiver import RUNS, nested
from tests.support.peers import BANK, configure, eventually
from tests.support.ports import free_address
from tests.support.postgres import new_server


@pytest.fixture(autouse=True)
def every_warning(monkeypatch):
    """The exporter would leave out one that it gave lately."""
    log = logging.getLogger("opentelemetry.exporter.otlp.proto.grpc.exporter")
    monkeypatch.setattr(log, "filters", [])


class Site:
    def __init__(self, folder, store=""):
        path = init_directory(folder / "bank", BANK).path
        configure(path, store)
        self.address = free_address()
        with (path / "fednode.toml").open("a") as settings:
            settings.write(f'[otlp]\nlisten = "{self.address}"\n')
        self.opened = OpenPeer(path, EMBEDDED)
        self.coordinator, self.peer = self.opened.coordinator, Peer(Embedded(self.opened))
        self.peer.create_token("agent", "tracer", lineage=RUNS, out=folder / "token")
        self.secret = json.loads((folder / "token").read_text())["secret"]
        self.listen()

    def listen(self):
        holding = Holding(self.coordinator, self.opened.directory.config.otlp)
        self.listener, self.certificate = receiver._listen(self.opened, holding)

    def close(self):
        self.listener.stop(0)
        self.peer.close()

    def post(self, body):
        """The status and `Retry-After` of the web port's application, in the listener's lanes."""
        api = ServedApi(BANK, None, None, self.listener._lanes, lambda *_: None)
        holding = Holding(self.coordinator, self.opened.directory.config.otlp)
        transport = httpx.ASGITransport(OtlpOverHttp(api, services_by_signal(holding)))
        headers = {
            "authorization": f"Bearer {self.secret}",
            "content-type": "application/x-protobuf",
        }
        client = httpx.AsyncClient(transport=transport, headers=headers)
        answer = trio.run(lambda: client.post("https://peer/v1/traces", content=body))
        return answer.status_code, answer.headers.get("retry-after")

    def assert_outlasts(self, failure, caplog, status=503):
        spans = nested("x" * 100_000)
        body = encode_spans(spans).SerializeToString()
        exporter = OTLPSpanExporter(
            f"https://{self.address}",
            credentials=grpc.ssl_channel_credentials(self.certificate),
            headers={"authorization": f"Bearer {self.secret}"},
            timeout=60,
        )
        with ThreadPoolExecutor(1) as thread, caplog.at_level(logging.WARNING):
            with failure:
                sent = thread.submit(exporter.export, spans)
                assert self.post(body) == (status, "2")
                eventually(lambda: sent.done() or "Transient error" in caplog.text)
            assert sent.result() is SpanExportResult.SUCCESS
        exporter.shutdown()
        assert self.post(body) == (200, None)
        # This exporter retries more statuses than OTLP asks of the others.
        assert "Transient error StatusCode.UNAVAILABLE" in caplog.text
        assert caplog.text.count("Transient error") == caplog.text.count("StatusCode.UNAVAILABLE")
        assert [node.kind for node in self.peer.query(RUNS)] == ["tool", "outcome"]


@contextmanager
def full_disk(site):
    def limit(pages):
        sql = f"PRAGMA max_page_count = {pages}"
        site.coordinator.partition.store.write(lambda tables: tables.session.run(sql))

    limit(1)
    yield
    limit(10**6)


@contextmanager
def frozen(site):
    site.coordinator.signer.frozen = "a witness holds a later head"
    yield
    site.coordinator.signer.frozen = ""


@contextmanager
def too_many_calls(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(site.listener._lanes.of("Export"), "most_calls", 0)
        yield


@contextmanager
def too_many_writes(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fednode.store.writer.MAX_WAITING", 0)
        yield


@contextmanager
def draining(site):
    site.listener._draining.set()
    yield
    site.listener.stop(0)
    site.listen()


@pytest.mark.parametrize("failure", [full_disk, frozen, too_many_calls, too_many_writes, draining])
def test_a_failure_of_the_peer(failure, tmp_path, caplog):
    with closing(Site(tmp_path)) as site:
        status = 429 if failure in (too_many_calls, too_many_writes) else 503
        site.assert_outlasts(failure(site), caplog, status)


def test_an_outage_of_postgresql(tmp_path, caplog):
    @contextmanager
    def outage():
        server.stop()
        yield
        server.start()

    with new_server() as server, closing(Site(tmp_path, server.url())) as site:
        site.assert_outlasts(outage(), caplog)
