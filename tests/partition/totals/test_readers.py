import pytest

from fednode.partition.auth.caller import THE_OWNER, Caller
from fednode.partition.totals.readers import may_read_sum

BANK = "bank.example"
SUMS = {
    "all": ("partition", ""),
    "ada": ("actor", "ada"),
    "bob": ("actor", "bob"),
    "inside": ("run", f"{BANK}/a/1"),
    "beside": ("run", f"{BANK}/ab"),
}


@pytest.mark.parametrize(
    ("caller", "readable"),
    [
        (THE_OWNER, "all ada bob inside beside"),
        (Caller("operator", "ada"), "all ada bob inside beside"),
        (Caller("operator", "ada", BANK), "all ada bob inside beside"),
        (Caller("agent", "ada"), "all ada inside beside"),
        (Caller("agent", "ada", f"{BANK}/a"), "inside"),
        (Caller("operator", "ada", f"{BANK}/a"), "inside"),
    ],
)
def test_a_token_reads_no_sum_that_is_wider_than_itself(caller, readable):
    assert [name for name in SUMS if may_read_sum(caller, BANK, *SUMS[name])] == readable.split()
