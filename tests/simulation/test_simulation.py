import pytest

from tests.simulation.world import simulate


@pytest.mark.parametrize("first", range(0, 100, 20))
def test_a_quick_batch_holds_every_promise(first):
    fingerprints = {simulate(seed)[0] for seed in range(first, first + 20)}
    assert len(fingerprints) == 20


@pytest.mark.parametrize("seed", range(5))
def test_a_seed_replays_exactly(seed):
    assert simulate(seed) == simulate(seed)
