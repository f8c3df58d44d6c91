"""A verdict does not depend on the host's time zones, locale or environment."""

import os
import subprocess
import sys
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
import wasmtime

from fednode.admission.engines.base import Verdict
from fednode.admission.engines.cel import time_zones
from fednode.admission.engines.cel.engine import compile_cel
from fednode.admission.engines.languages import compile_predicate
from tests.support.logs import Owner, check, codes
from tests.support.trust import make_federation

SUMMER = 'timestamp("2026-07-01T10:00:00Z")'
OFFICE = """[[rule]]
name = "office-hours"
require = 'timestamp(fields.at).getHours(fields.zone) < 17'
"""
NOON = {"at": "2026-07-01T09:00:00Z", "zone": "Europe/Kyiv"}


def judge(source, **fields):
    return compile_cel(source).evaluate({"fields": fields})


@pytest.fixture
def bank():
    bank = Owner(make_federation("bank.example", "vendor.example"), "bank.example")
    bank.set_policy(OFFICE)
    return bank


def audit(bank):
    bank.anchor()
    return check(bank.world, bank.section())


@pytest.mark.parametrize("other_files", [False, True])
def test_the_hosts_zone_files_and_settings_are_not_read(tmp_path, other_files):
    if other_files:
        (tmp_path / "Europe").mkdir()
        (tmp_path / "Europe/Kyiv").write_bytes((files("tzdata") / "zoneinfo/Japan").read_bytes())
    rule = (
        f'{SUMMER}.getHours("Europe/Kyiv") == 13 && {SUMMER}.getHours() == 10 '
        f'&& string({SUMMER}) == "2026-07-01T10:00:00Z" && string(1.5) == "1.5"'
    )
    code = (
        "import os; from fednode.admission.engines.cel.engine import compile_cel; "
        f"print(compile_cel({rule!r}).evaluate({{}}).holds, os.environ['TZDIR'])"
    )
    env = os.environ | {"TZDIR": str(tmp_path), "TZ": "JST-9", "LC_ALL": "C"}
    shown = subprocess.check_output(
        [sys.executable, "-c", code], env=env, cwd=Path(__file__).parents[3], text=True
    )
    assert shown.split() == ["True", str(tmp_path)]


def test_every_zone_agrees_with_pythons_reading_of_it():
    time = "timestamp(fields.at)"
    rule = f"{time}.getHours(fields.zone) * 60 + {time}.getMinutes(fields.zone) == fields.minute"
    for name in (files("tzdata") / "zones").read_text().split():
        with (files("tzdata") / "zoneinfo" / name).open("rb") as file:
            zone = ZoneInfo.from_file(file)
        for year, month in (1995, 7), (2027, 1), (2027, 7), (2090, 7):
            at = datetime(year, month, 1, tzinfo=UTC)
            local = at.astimezone(zone)
            minute = local.hour * 60 + local.minute
            assert judge(rule, at=at.isoformat(), zone=name, minute=minute).holds, (name, at)


@pytest.mark.parametrize(
    "part",
    [
        "FullYear",
        "Month",
        "Date",
        "DayOfMonth",
        "DayOfWeek",
        "DayOfYear",
        "Hours",
        "Minutes",
        "Seconds",
        "Milliseconds",
    ],
)
def test_every_part_of_a_time_takes_the_same_zones(part):
    get = f'timestamp("2026-12-31T23:00:00.5Z").get{part}'
    assert judge(f'{get}("Asia/Kolkata") == {get}("+05:30")') == Verdict(True)
    assert judge(f'{get}("localtime") >= 0').cause == "error"


@pytest.mark.parametrize(
    "zone", ["Mars/Base", "libc:localtime", "/etc/localtime", "file:Japan", "../zoneinfo/Japan"]
)
def test_an_unknown_zone_is_an_error(zone):
    hours = f"{SUMMER}.getHours(fields.zone) < 17"
    for rule in hours, f"fields.missing || {hours}", f"[1].all(n, {hours})":
        verdict = judge(rule, zone=zone)
        assert (verdict.holds, verdict.cause, zone in verdict.detail) == (False, "error", True)
    assert judge(f"{hours} || true", zone=zone) == Verdict(True)
    assert judge(hours, zone=5).cause == "error"


def test_only_a_rule_that_may_read_zone_data_names_its_version():
    plain = compile_cel("approved").engine
    for zone in "", '"UTC"', '"-02:30"':
        assert compile_cel(f"{SUMMER}.getHours({zone}) < 17").engine == plain
    for zone in '"Europe/Kyiv"', "fields.zone":
        engine = compile_cel(f"{SUMMER}.getHours({zone}) < 17").engine
        assert engine == f"{plain}+{time_zones.VERSION}"


def recorded_by(engine):
    def edit(core):
        core.decision.engines[:] = [engine]

    return edit


def test_a_decision_that_names_no_zone_data_is_still_run_again(bank):
    bank.step("wire", fields=NOON, edit=recorded_by(compile_cel("approved").engine))
    report = audit(bank)
    assert (report.verdict, report.rechecked) == ("verified", 1)


def test_a_difference_is_invalid_only_under_the_same_zone_data(bank):
    late = NOON | {"at": "2026-07-01T14:30:00Z"}
    older = f"{compile_cel('approved').engine}+tzdata.2020a"
    bank.step("wire", fields=late, admit=True, edit=recorded_by(older))
    report = audit(bank)
    assert (report.verdict, codes(report.findings)) == ("insufficient", {"engine-version"})
    bank.step("wire", fields=late, admit=True)
    assert audit(bank).verdict == "invalid"


def test_a_zone_that_the_verifier_lacks_is_not_invalid(bank, monkeypatch):
    def with_newer_zones(core):
        core.decision.engines[:] = [
            one.replace("tzdata.", "tzdata.9") for one in core.decision.engines
        ]

    bank.step("wire", fields=NOON, edit=with_newer_zones)
    monkeypatch.setattr(time_zones, "_names", frozenset)
    report = audit(bank)
    assert (report.verdict, codes(report.findings)) == ("insufficient", {"engine-version"})


def test_a_host_that_cannot_start_a_module_gives_no_verdict(monkeypatch):
    module = b"""(module (@custom "fednode.reads" "") (memory (export "memory") 1)
      (func (export "alloc") (param i32) (result i32) (i32.const 0))
      (func (export "decide") (param i32 i32) (result i32) (i32.const 1)))"""
    predicate = compile_predicate("wasm", module)
    assert predicate.evaluate({}).holds

    def starved(*_):
        raise wasmtime.WasmtimeError("mmap failed to reserve 0x1020000 bytes")

    monkeypatch.setattr(wasmtime, "Instance", starved)
    assert predicate.evaluate({}).cause == "absent"
