import itertools
import logging
import random

import pytest

from tests.simulation.mix import FEATURES, draw_features
from tests.simulation.world import simulate
from tests.support.helpers import THOROUGH


def draws_most_of(pairs, seed):
    features = draw_features(random.Random(seed))
    return sum(features.issuperset(pair) for pair in pairs) > 0.8 * len(pairs)


@pytest.mark.timeout(400)
def test_a_quick_batch_holds_every_promise_and_if_thorough_brings_every_two_features_together():
    unmet = set(itertools.combinations(FEATURES, 2) if THOROUGH else ())
    fewest, fingerprints = 100 if THOROUGH else 20, []
    short_cuts = {"commits on the loop", "jobs in groups", "workers: kill", "workers: hand over"}
    short_cuts |= {"cluster: hand over", "cluster: leases that ran out"}
    logging.disable()
    try:
        for seed in range(5000):
            if seed < 100 or draws_most_of(unmet, seed):
                # Rare pairs meet sooner by themselves, unless they need a third feature.
                others = set(FEATURES).difference(*unmet) if seed >= 100 and seed % 2 else ()
                fingerprint, counts, pairs = simulate(seed, others)
                short_cuts -= {name for name, count in counts.items() if count}
                fingerprints.append(fingerprint)
                unmet -= pairs
            if len(fingerprints) >= (400 if unmet else fewest):
                break
    finally:
        logging.disable(logging.NOTSET)
    assert (unmet | short_cuts, len(set(fingerprints))) == (set(), len(fingerprints))


@pytest.mark.parametrize("seed", range(5))
def test_a_seed_replays_exactly(seed):
    assert simulate(seed) == simulate(seed)
