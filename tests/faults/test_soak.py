"""Some seconds of the soak, which are too few to judge its memory."""

import sys

import pytest

from tests.faults.soak import soak


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
def test_a_short_soak(tmp_path):
    assert "acknowledged nodes kept" in soak(tmp_path, 5)
