"""A remote evaluator gives the library's verdicts, and no fault of it opens the gate."""

import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import grpc
import pytest
from msgspec.structs import replace

import fednode
from fednode.admission.engines.base import BadPredicate, MissingEngine, Reads, Verdict
from fednode.admission.engines.header_views import LazyMapping
from fednode.admission.engines.languages import compile_predicate
from fednode.daemon.local import LocalFederation
from fednode.daemon.services.evaluator import EvaluatorService
from fednode.errors import BadFile, BadPolicy, Unreachable
from fednode.peer.certificates import new_certificate
from fednode.peer.config import Config
from fednode.peer.evaluator import wire
from fednode.peer.evaluator.client import RemoteEvaluator
from fednode.rpc import methods
from fednode.rpc.credentials import EvaluatorCredential, read_credential
from fednode.v1 import evaluator_pb2 as pb
from tests.support.peers import BANK, cli, eventually
from tests.support.sites import NEVER, POLICY, rejected

Reply = pb.EvaluateResponse
_numbers = itertools.count()


class Process:
    def __init__(self, folder):
        self.folder = folder
        self.credential = folder / "evaluator.token"

    def start(self):
        command = [sys.executable, "-m", "fednode", "evaluator", "serve", "--dir", self.folder]
        self.child = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert self.child.stdout.readline().startswith(b"ready evaluator listen=127.0.0.1:")

    def stop(self, how=signal.SIGTERM):
        self.child.send_signal(how)
        self.child.communicate(timeout=60)
        return self.child.returncode

    @contextmanager
    def paused(self):
        self.child.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(self.child.pid, os.WUNTRACED)
            yield
        finally:
            self.child.send_signal(signal.SIGCONT)


class Mock:
    """An honest evaluator, until `lies` maps a method to what it does with the honest reply."""

    def __init__(self, credential):
        self.credential, self.lies, self.inputs = credential, {}, []
        self._honest = EvaluatorService()
        handlers = {
            "Compile": grpc.unary_unary_rpc_method_handler(self._compile),
            "Evaluate": grpc.unary_unary_rpc_method_handler(self._evaluate),
        }
        handler = grpc.method_handlers_generic_handler(methods.EVALUATOR.full_name, handlers)
        self.server = grpc.server(ThreadPoolExecutor(2), [handler])
        key, certificate = new_certificate("mock")
        tls = grpc.ssl_server_credentials([(key, certificate)])
        address = f"127.0.0.1:{self.server.add_secure_port('127.0.0.1:0', tls)}"
        file = EvaluatorCredential(address=address, certificate=certificate.decode(), secret="s")
        credential.write_bytes(file.to_bytes())
        self.server.start()

    def _compile(self, data, _context):
        return self._send("Compile", self._honest.compile(None, pb.CompileRequest.FromString(data)))

    def _evaluate(self, data, _context):
        request = pb.EvaluateRequest.FromString(data)
        self.inputs.append(wire.decode_input(request.input))
        return self._send("Evaluate", self._honest.evaluate(None, request))

    def _send(self, method, honest):
        reply = self.lies[method](honest) if method in self.lies else honest
        return reply if isinstance(reply, bytes) else reply.SerializeToString()


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    process = Process(tmp_path_factory.mktemp("evaluator"))
    process.start()
    yield process
    assert process.stop() == 0


@pytest.fixture(scope="module")
def remote(process):
    with closing(RemoteEvaluator(process.credential, 60)) as remote:
        yield remote


@pytest.fixture
def mock(tmp_path):
    mock = Mock(tmp_path / "mock.token")
    yield mock
    mock.server.stop(0).wait()


def bank_using(root, credential, deadline=60):
    peers = LocalFederation(root, [BANK])
    file = peers[BANK] / "fednode.toml"
    path = os.path.relpath(credential, peers[BANK])
    file.write_text(
        replace(Config.read(file), evaluator=path, evaluator_deadline=deadline).to_toml()
    )
    return peers


def pay(sent, amount):
    sent.append(amount)


def wire_money(bank, amount=5, **options):
    """The causes of its refusal, or None once the tool has run."""
    sent = []
    run = bank.run(f"{BANK}/run-{next(_numbers)}", actor="agent")
    try:
        run.call("tool", "wire", partial(pay, sent), {"amount": amount}, **options)
    except fednode.Refused as refused:
        assert sent == []
        stored = bank.get(refused.refusal.ref).header.core.refusal
        return [failure.cause for failure in stored.failures]
    assert sent == [amount]
    return None


def nested(depth):
    return [nested(depth - 1)] if depth else []


VALUES = [
    *(None, True, 0, 1, 1.0, -0.0, 1e308, 5e-324, 2**63, 2**64, -(10**400)),
    *(float("nan"), float("inf"), float("-inf")),
    *("", "a", "a\0b", "\ud800", "\udc00\ud800", "\U0001f512", "\\ud800", "NaN"),
    *(b"", b"a", b"a\0\xff", [1, "a", [None]], {"a": 1, "\ud800": {"": 2}}, nested(199)),
]
RULES = [
    "fields.x <= 1000",
    "fields.x == 1",
    "fields.x == 'a'",
    "fields.x == b'a'",
    "type(fields.x) == double",
    "size(fields.x) > 1",
    "has(fields.x)",
    "fields.x",
    "fields.missing > 0",
    "fields.x == state.x",
    "fields.exists(k, fields[k] == null) || approved",
]
MODULE = """(module (@custom "fednode.reads" "fields.x") (memory (export "memory") 1)
  (func (export "alloc") (param i32) (result i32) i32.const 0)
  (func (export "decide") (param i32 i32) (result i32)
    (if (i32.gt_u (local.get 1) (i32.const 300)) (then (loop (br 0))))
    (i32.rem_u (local.get 1) (i32.const 3))))"""
PREDICATES = [
    *(("cel", rule) for rule in RULES),
    ("datalog", 'allow if field("x", $x), $x <= 1000;'),
    ("datalog", 'allow if field($name, $x), state("x", $x);'),
    ("wasm", MODULE),
]
ENGINES = {"cel": "cel_expr_python", "datalog": "biscuit_auth", "wasm": "wasmtime"}


def test_values_cross_exactly():
    variables = {"fields": dict(zip(map(str, itertools.count()), VALUES, strict=False))}
    assert repr(wire.decode_input(wire.encode_input(variables))) == repr(variables)


@pytest.mark.parametrize(("language", "rule"), PREDICATES, ids=lambda text: text[:40])
def test_the_verdicts_are_the_librarys(remote, language, rule):
    pytest.importorskip(ENGINES[language])
    source = rule.encode()
    here, there = compile_predicate(language, source), remote.compile(language, source)
    assert (there.reads, there.engine) == (here.reads, here.engine)
    for value in VALUES:
        variables = {"fields": {"x": value}, "state": {"x": value}, "approved": False}
        assert there.evaluate(variables) == here.evaluate(variables), value


def test_large_inputs_cross(remote):
    parents = [LazyMapping({"seq": int}, seq) for seq in range(10_000)]
    rule = b"parents[9999].seq == 9999 && size(fields.x) == 20000000"
    for value in ("x" * 20_000_000, bytes(20_000_000)):
        variables = {"parents": parents, "fields": {"x": value}}
        assert remote.compile("cel", rule).evaluate(variables) == Verdict(True)


@pytest.mark.parametrize(
    ("language", "source"), [("cel", b"true &&\n feilds.x"), ("cel", b"\xff"), ("lisp", b"t")]
)
def test_a_bad_source_is_reported_as_the_library_does(remote, language, source):
    faults = []
    for compile in (compile_predicate, remote.compile, remote.check):
        with pytest.raises(BadPredicate) as raised:
            compile(language, source)
        faults.append((raised.value.render(), raised.value.line))
    assert len(set(faults)) == 1


def test_a_dead_evaluator_refuses_and_is_used_again_once_back(process, tmp_path):
    peers = bank_using(tmp_path, process.credential)
    with fednode.open(peers[BANK]) as bank:
        bank.set_policy(POLICY)
        assert [wire_money(bank), wire_money(bank, 5000)] == [None, [""]]
        process.stop(signal.SIGKILL)
        assert wire_money(bank) == ["absent"]
        with rejected(bank, "unreachable", "the evaluator") as raised:
            bank.set_policy(POLICY.replace("1000", "2000"))
        assert raised.value.retryable
    sent = []
    # This peer first compiles its policy with the evaluator away.
    with fednode.open(peers[BANK]) as bank:

        def program():
            run = bank.run(f"{BANK}/resumed", actor="agent")
            run.call("tool", "wire", partial(pay, sent), {"amount": 7})

        with pytest.raises(fednode.Refused, match="evaluator was absent"):
            program()
        assert wire_money(bank, predicate="1 +") == ["absent", "absent"]
        assert sent == []
        process.start()
        eventually(lambda: wire_money(bank) is None)
        program()
        assert sent == [7]
        assert [wire_money(bank, 5000), wire_money(bank, predicate="1 +")] == [[""], ["error"]]
        assert not bank.replay().differing


def test_a_paused_evaluator_refuses_a_whole_batch_and_recovers(process, tmp_path):
    with bank_using(tmp_path, process.credential, deadline=1) as peers:
        peers.start(anchor_every=NEVER)
        with fednode.connect(peers[BANK]) as bank:
            bank.set_policy(POLICY)
            batch = [
                fednode.Proposal("tool", f"{BANK}/batch", "wire", fields={"amount": 5}).encode()
                for _ in range(1000)
            ]
            with process.paused():
                # At a deadline for each, this would take a quarter of an hour.
                answers = bank.send(batch)
                assert wire_money(bank) == ["absent"]
            refusals = [answer.node.header.core.refusal for answer in answers]
            assert [refusal.failures[0].cause for refusal in refusals] == ["absent"] * 1000
            eventually(lambda: wire_money(bank) is None)


def test_no_tool_runs_on_a_rule_out_of_budget_or_wrong_in_type(process, tmp_path):
    with fednode.open(bank_using(tmp_path, process.credential)[BANK]) as bank:
        with pytest.raises(BadPolicy, match="line 4: `require` does not compile"):
            bank.set_policy(POLICY.replace("<= 1000", "<="))
        bank.set_policy(POLICY.replace("<= 1000", ""))
        assert [wire_money(bank, value) for value in (1, "true", True)] == [
            ["error"],
            ["error"],
            None,
        ]
        bank.set_policy(POLICY.replace(" <= 1000", ".all(a, fields.amount.all(b, a + b >= 0))"))
        assert [wire_money(bank, list(range(n))) for n in (200, 20)] == [["budget"], None]
        assert not bank.replay().differing


def test_it_reads_totals_and_tool_call_and_decides_labels(process, tmp_path):
    tables = "[[total]]\nname = 'paid'\nadd = 'fields.amount'\n[[label]]\nname = 'call'\n"
    require = 'totals.paid <= 0.3 && "call" in labels'
    policy = f"{tables}when = 'tool_call'\n[[rule]]\nname = 'cap'\nrequire = '{require}'"
    with fednode.open(bank_using(tmp_path, process.credential)[BANK]) as bank:
        bank.set_policy(policy)
        assert [wire_money(bank, amount) for amount in (0.1, 0.2, 0.1)] == [None, None, [""]]
        assert not bank.replay().differing


def test_a_peer_needs_no_engine_of_its_own(process, tmp_path, monkeypatch):
    for package in (ENGINES["datalog"], ENGINES["wasm"]):
        pytest.importorskip(package)
        monkeypatch.setitem(sys.modules, package, None)
    policy = POLICY.replace("'fields.amount <= 1000'", "'gate.wat'\nlanguage = 'wasm'")
    own = {"language": "datalog", "source": 'allow if field("amount", $x), $x <= 1000;'}
    with fednode.open(bank_using(tmp_path, process.credential)[BANK]) as bank:
        bank.set_policy(policy, {"gate.wat": MODULE.replace("fields.x", "fields.amount").encode()})
        # The module answers with its input's length, modulo 3, and never ends on a long one.
        causes = [wire_money(bank, amount) for amount in (1, 10, 100, "x" * 300)]
        assert causes == [["error"], [""], None, ["budget"]]
        assert [wire_money(bank, n, predicate=own) for n in (100, 100_000)] == [None, [""]]


def test_a_wrong_pin_or_secret_is_absent_until_the_file_is_right(process, tmp_path):
    right, file = read_credential(process.credential, EvaluatorCredential), tmp_path / "copy"
    for why, wrong in {
        "pinned certificate": replace(right, certificate=new_certificate("other")[1].decode()),
        "does not know this secret": replace(right, secret="stale"),
    }.items():
        file.write_bytes(wrong.to_bytes())
        with closing(RemoteEvaluator(file, 60)) as remote:
            predicate = remote.compile("cel", b"true")
            holds, cause, detail = predicate.evaluate({})
            assert (holds, cause, why in detail) == (False, "absent", True)
            file.write_bytes(right.to_bytes())
            eventually(lambda predicate=predicate: predicate.evaluate({}).holds)


def yes(honest, **changes):
    return Reply(**{"verdict": Reply.VERDICT_HOLDS, "compiled": honest.compiled, **changes})


def reading(*variables):
    return wire.encode_compiled("cel/1", Reads(frozenset(variables), None, None))


def test_a_reply_of_the_wrong_shape_is_never_a_yes(mock, tmp_path):
    with fednode.open(bank_using(tmp_path, mock.credential)[BANK]) as bank:
        bank.set_policy(POLICY)
        for nonsense in (
            lambda honest: b"",
            lambda honest: b"true",
            lambda honest: honest.SerializeToString()[:-3],
            lambda honest: yes(honest, verdict=99),
            lambda honest: yes(honest, detail="it crashed"),
            lambda honest: yes(honest, compiled=None),
            lambda honest: yes(honest, compiled=pb.CompiledPredicate(engine="cel/1")),
            lambda honest: yes(honest, compiled=reading("read_by")),
            lambda honest: yes(honest, compiled=reading("state")),
            lambda honest: 1 / 0,
        ):
            mock.lies["Evaluate"] = nonsense
            assert wire_money(bank) == ["absent"]
        mock.lies.clear()
        eventually(lambda: wire_money(bank) is None)


def test_a_compilation_that_failed_is_not_remembered(mock):
    lacking = pb.CompileResponse(fault=wire.encode_fault(MissingEngine("no engine")))
    with closing(RemoteEvaluator(mock.credential, 60)) as remote:
        for reply, error in (
            (b"", Unreachable),
            (pb.CompileResponse(fault=pb.CompileFault()), Unreachable),
            (pb.CompileResponse(compiled=reading("read_by")), Unreachable),
            (lacking, MissingEngine),
        ):
            mock.lies["Compile"] = lambda honest, reply=reply: reply
            with pytest.raises(error):
                remote.check("cel", b"true")
            predicate = remote.compile("cel", b"!has(fields.x)")
            assert not predicate.reads.variables
            mock.lies.clear()
            # Nothing was gathered, so `fields.x` would wrongly look unset.
            assert predicate.evaluate({"fields": {}}).cause == "absent"
            eventually(lambda predicate=predicate: predicate.reads.fields == {"x"})
            assert predicate.evaluate({"fields": {"x": 1}}) == Verdict(False)


def test_only_what_a_rule_reads_crosses(mock, tmp_path):
    with fednode.open(bank_using(tmp_path, mock.credential)[BANK]) as bank:
        bank.set_policy(POLICY)
        bank.run(f"{BANK}/run", actor="agent").commit("tool", "wire", {"amount": 5, "iban": "X"})
    when, require = mock.inputs
    assert (list(when), require) == (["node"], {"fields": {"amount": 5}})


def test_an_evaluator_that_always_says_yes_is_caught(mock, tmp_path):
    peers, bundle = bank_using(tmp_path, mock.credential), tmp_path / "bundle"
    mock.lies["Evaluate"] = yes
    with fednode.open(peers[BANK]) as bank:
        bank.set_policy(POLICY)
        step = bank.run(f"{BANK}/run", actor="agent").commit("tool", "wire", {"amount": 5000})
        bank.anchor()
        bank.disclose(step, out=bundle, reveal=["amount"])
    caught = "should have been refused by 'small-wires'"
    assert caught in cli("replay", "-C", peers[BANK], expect=1).out
    assert caught in cli("verify", bundle, "--trust", peers.manifest, expect=1).out


def test_a_peer_names_a_credential_that_it_cannot_read(tmp_path):
    with pytest.raises(BadFile, match=r"fednode\.toml: evaluator: cannot read .*gone"):
        fednode.open(bank_using(tmp_path, tmp_path / "gone")[BANK])


def test_the_command_keeps_its_secrets_and_its_directory_to_itself(process):
    for name in ("tls.pem", "evaluator.token"):
        assert (process.folder / name).stat().st_mode & 0o077 == 0
    assert "directory-busy" in cli("evaluator", "serve", "--dir", process.folder, expect=2).err
