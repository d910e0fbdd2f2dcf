"""How often the intervals of all segments cover their true lifts at once.

python -m benchmarks.cpe_segments [--trials N]

The segments are the first states of a random MDP. The state changes within an episode, which is
the hard case for marginal weights, since those are not particular to a segment.
"""

import argparse

import numpy as np
import pyarrow as pa

from benchmarks.cpe_accuracy import covers, report_on_arrays, share, show
from benchmarks.cpe_problems import states_in, with_column
from reagent_lite.cpe.report import Report
from reagent_lite.envs.finite import random_mdp

GAMMA = 0.95
# The target's distance from the uniform behavior policy toward the best, and noise features.
FAMILIES = {"near": (0.25, 0), "greedy": (1.0, 0), "greedy, with trees": (1.0, 3)}


def trial(seed: int, distance: float, noise_features: int) -> tuple[Report, bool]:
    mdp = random_mdp(seed, states=8, actions=3, mean_length=12)
    behavior = mdp.uniform_policy()
    target = (1 - distance) * behavior + distance * mdp.best_policy(GAMMA)
    logs = mdp.logs(behavior, episodes=1000, seed=seed)
    states, rng = states_in(logs), np.random.default_rng(seed)
    features = {"state": states} | {f"z{k}": rng.random(len(logs)) for k in range(noise_features)}
    logs = with_column(logs, "target", mdp.column(target, states))
    logs = with_column(logs, "state_features", pa.table(features).to_struct_array())
    report = report_on_arrays(logs, {"gamma": GAMMA, "cpe.segments": ["state"]})
    values = [(policy * mdp.q_values(policy, GAMMA)).sum(axis=1) for policy in (target, behavior)]
    lifts = values[0] - values[1]
    return report, all(covers(each.lift, lifts[int(each.value)]) for each in report.segments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    seeds, rows = range(parser.parse_args().trials), []
    for name, family in FAMILIES.items():
        results = [trial(seed, *family) for seed in seeds]
        kinds = sorted({str(report.evidence) for report, _ in results})
        rows.append([name, ", ".join(kinds), share(covered for _, covered in results)])
    show(["target", "evidence", "all 8 segments covered"], rows)


if __name__ == "__main__":
    main()
