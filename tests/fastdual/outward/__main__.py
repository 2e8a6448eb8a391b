"""Judge the bounds of a range of seeds: python -m tests.fastdual.outward 0 20000"""

import argparse
import sys
from collections import Counter

from tests.fastdual.outward.trial import Trial
from tests.fastdual.outward.user_layers import registered


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last seed")
    parser.add_argument("--plain", action="store_true", help="judge the bounds without outward")
    arguments = parser.parse_args()
    seeds, totals = range(arguments.first, arguments.stop), Counter()
    for seed in seeds:
        trial = Trial(seed, outward=not arguments.plain)
        try:
            ends = trial.ends
        except Exception as error:
            totals["raised"] += 1
            print(trial, repr(error), sep="\n  ", flush=True)
            continue
        violations = trial.violations()
        totals.update(ends=len(ends), finite=int(ends.isfinite().sum()))
        totals.update(violated=bool(violations), nan=bool(ends.isnan().any()))
        if violations or ends.isnan().any():
            print(trial, *violations or ["an end is NaN"], sep="\n  ", flush=True)
    print(
        f"{len(seeds)} networks, {totals['ends']} bounds compared, "
        f"{totals['finite'] / max(totals['ends'], 1):.1%} of them finite. Networks with "
        f"a violation: {totals['violated']}; a NaN: {totals['nan']}; "
        f"an exception: {totals['raised']}."
    )
    return int(totals["violated"] + totals["nan"] + totals["raised"] > 0)


if __name__ == "__main__":
    with registered():
        sys.exit(main())
