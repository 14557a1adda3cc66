"""Run the simulation: `python -m tests.simulation --seeds 10000`, or `--first N --seeds 1`."""

import argparse
import collections
import logging
import multiprocessing
import sys
import traceback

from cellkeep.store_sqlite.errors import describe
from tests.simulation.world import simulate


def attempt(seed):
    logging.disable()
    try:
        return seed, simulate(seed)[1], None
    except Exception as error:
        return seed, None, (describe(error), traceback.format_exc())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    total = collections.Counter()
    with multiprocessing.Pool() as pool:
        seeds = range(options.first, options.first + options.seeds)
        for done, (seed, counts, failure) in enumerate(pool.imap(attempt, seeds, 4), 1):
            if failure:
                print(failure[1], file=sys.stderr)
                print(f"FAILED seed {seed}: {failure[0]}")
                return 1
            total += counts
            if done % 500 == 0:
                print(f"{done} of {options.seeds}", file=sys.stderr)
    print(f"{options.seeds} seeds held every promise.")
    print(*(f"{count:9} {name}" for name, count in sorted(total.items())), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
