"""The benchmark: `python -m tests.bench`. It needs Linux, node, a C compiler and strace."""

import argparse
import collections
import re
import resource
import sys

from tests.bench import measures, report
from tests.bench.rig import Rig
from tests.support.helpers import ROOT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", default=ROOT / "build/bench", help="for the peers and the data")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--beside", metavar="COMMIT", help="measure this commit too")
    parser.add_argument("--tiny", action="store_true", help="only check that it all runs")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="functions of measures.py")
    parser.add_argument(
        "--update-docs", action="store_true", help="rewrite the rows of what was measured"
    )
    options = parser.parse_args()

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    rig = Rig(options.home, options.beside)
    rig.install()
    results = collections.defaultdict(lambda: collections.defaultdict(list))
    for take in measures.EVERY_ROUND * (1 if options.tiny else options.rounds) + measures.ONCE:
        if options.only is None or take.__name__ in options.only:
            for measure, who, value in take(rig, lambda full, tiny: tiny if options.tiny else full):
                print(f"{measure} | {who} | {report.number(value)}", file=sys.stderr)
                results[measure][who].append(value)
    print(report.as_text(tables := report.tables(results)))
    if options.update_docs:
        page = ROOT / "docs/reference/performance.md"
        (old,) = re.findall(r"\| Measure \|.*?(?=\n\n## )", text := page.read_text(), re.S)
        tables = report.merged(old, tables) if options.only else tables
        page.write_text(text.replace(old, report.as_text(tables)))
        (ROOT / "docs/reference/performance.svg").write_text(report.chart(tables))


if __name__ == "__main__":
    main()
