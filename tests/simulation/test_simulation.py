import itertools
import logging

import pytest

from tests.simulation.mix import FEATURES
from tests.simulation.world import simulate


@pytest.mark.timeout(400)
def test_a_quick_batch_holds_every_promise_and_brings_every_two_features_together():
    unmet, fingerprints = set(itertools.combinations(FEATURES, 2)), []
    logging.disable()
    try:
        while len(fingerprints) < 100 or (unmet and len(fingerprints) < 400):
            fingerprint, _, pairs = simulate(len(fingerprints))
            fingerprints.append(fingerprint)
            unmet -= pairs
    finally:
        logging.disable(logging.NOTSET)
    assert (unmet, len(set(fingerprints))) == (set(), len(fingerprints))


@pytest.mark.parametrize("seed", range(5))
def test_a_seed_replays_exactly(seed):
    assert simulate(seed) == simulate(seed)
