import shutil
import sys

import pytest

from tests.faults.kills import kill_under_load
from tests.faults.restores import restore_at_random

cuts_power = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)
LOADS = {"turns", "transfers", "state", "artifact", "fork", "alarm", "deleted"}


async def test_p7_p12_kills_under_load_lose_and_double_nothing(tmp_path):
    counts, lost = await kill_under_load(tmp_path, 8, quick=True)
    assert (lost, LOADS - counts.keys(), counts["recoveries"] > 0) == ([], set(), True)


@cuts_power
@pytest.mark.slow
async def test_p5_a_power_cut_loses_nothing_that_was_acknowledged(tmp_path):
    counts, lost = await kill_under_load(tmp_path, 5, power_cuts=True)
    assert (lost, LOADS - counts.keys()) == ([], set())


@cuts_power
@pytest.mark.slow
async def test_without_syncing_a_power_cut_does_lose_data(tmp_path):
    _, lost = await kill_under_load(tmp_path, 2, power_cuts=True, sync=False)
    assert lost


@pytest.mark.slow
async def test_restores_from_a_server_that_is_killed_keep_the_total(tmp_path):
    assert (await restore_at_random(tmp_path, 3))[0] == 3
