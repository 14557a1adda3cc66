"""Run the simulation: `python -m tests.simulation --seeds 20000`, or `--first N --seeds 1`."""

import argparse
import collections
import functools
import hashlib
import multiprocessing
import sys

from tests.simulation.mix import FEATURES
from tests.simulation.world import attempt, prepare_worker


def print_pairs(pairs):
    print("\nSeeds in which two features met in one session:")
    print(" " * 14, *(f"{name:>6.6}" for name in FEATURES[:-1]))
    for at, name in enumerate(FEATURES[1:], 1):
        print(f"{name:14}", *(f"{pairs[other, name]:6}" for other in FEATURES[:at]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--without", action="append", choices=FEATURES, default=[])
    parser.add_argument("--keep-going", action="store_true", help="list every seed that fails")
    options = parser.parse_args()
    total, pairs, everything = collections.Counter(), collections.Counter(), hashlib.sha256()
    failures, seeds = 0, range(options.first, options.first + options.seeds)
    with multiprocessing.Pool(initializer=prepare_worker) as pool:
        outcomes = pool.imap(functools.partial(attempt, options.without), seeds)
        for done, (seed, outcome, failure) in enumerate(outcomes, 1):
            if failure:
                print(f"FAILED seed {seed}: {failure[0]}", flush=True)
                if not options.keep_going:
                    sys.exit(failure[1])
                failures += 1
            else:
                everything.update(outcome[0].encode())
                total += outcome[1]
                pairs.update(outcome[2])
            if done % 500 == 0:
                print(f"{done} of {options.seeds}", file=sys.stderr)
    print(f"{options.seeds - failures} of {options.seeds} seeds held every promise.")
    print(f"All that happened has the hash {everything.hexdigest()[:16]}.")
    print(*(f"{count:9} {name}" for name, count in sorted(total.items())), sep="\n")
    print_pairs(pairs)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
