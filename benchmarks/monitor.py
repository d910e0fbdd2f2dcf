"""How often `monitor` is wrong, and how soon it is right, in simulated live tests.

python -m benchmarks.monitor [null] [power] [harm] [drift]
"""

import argparse
import math
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from benchmarks.cpe_accuracy import show
from benchmarks.monitor_drift import drift_rows
from benchmarks.monitor_tests import DAY, LiveTest, World, clicks, losses, revenue
from reagent_lite.monitoring.analysis import Analysis
from reagent_lite.monitoring.verdict import judge
from reagent_lite.settings import Settings

SETTINGS = Settings()
RAMP = (0.05, 0.25, 0.5, 1.0)

NULL_TRIALS = 100
NULL = {
    "normal rewards that double over the test": World(trend=1),
    "2% clicks": World(8000, rewards=clicks, mean=0.02),
    "heavy-tailed revenue": World(rewards=revenue),
    "heavy-tailed losses": World(rewards=losses),
    "800 users who recur and change arm": World(users=800, user_spread=1, trend=1),
    "feedback after an hour, against 3 days": World(
        rewards=clicks, mean=0.3, delay_days=(3, 1 / 24)
    ),
    "feedback after 1 day, against 4": World(rewards=clicks, mean=0.3, delay_days=(4, 1)),
    "an advance that the last of 4 steps pays back": World(1500, steps=4, advance=3),
    "a fifth of the control's feedback is lost": World(lost=0.2),
    "episodes that outlast the test": World(400, steps=70, user_spread=1),
}
POWER = {
    "normal rewards, n = 200": (World(200), 0.5),
    "normal rewards, n = 2,000": (World(2000), 0.5),
    "normal rewards, n = 20,000": (World(20000), 0.5),
    "normal rewards, n = 2,000, share 5%": (World(2000), 0.05),
    "10% clicks, n = 4,000": (World(4000, rewards=clicks, mean=0.1), 0.5),
    "10% clicks, n = 4,000, share 5%": (World(4000, rewards=clicks, mean=0.1), 0.05),
    "a feature explains half, n = 2,000": (World(2000, user_spread=1), 0.5),
}
HARM = {
    "normal rewards, 0.4 deviations worse": World(lift=-0.4),
    "clicks fall from 20% to 8%": World(8000, rewards=clicks, mean=0.2, lift=-0.12),
    "the same, with the candidate's feedback faster": World(
        8000, rewards=clicks, mean=0.2, lift=-0.12, delay_days=(1, 1 / 24)
    ),
    "an advance, and 0.25 less a step": World(3000, steps=4, advance=3, lift=-0.25),
}


def share(flags) -> str:
    return f"{np.mean(list(flags)):.1%}"


def look(test: LiveTest, now: float):
    analysis = Analysis(test.traffic(now), SETTINGS)
    return analysis, *judge(analysis, test.share)


def looks(world: World, count: int) -> np.ndarray:
    return np.linspace(0, world.days * DAY, count + 1)[1:]


def null_test(world: World, seed: int) -> tuple[bool, bool, bool]:
    """Whether any of 50 looks says ship, says reject, or doubts the assignment.

    The share is raised after looks 17 and 34, whatever they say.
    """
    test, verdicts, codes = LiveTest(world, seed, RAMP[0]), set(), set()
    for number, now in enumerate(looks(world, 50), start=1):
        _, verdict, reasons = look(test, now)
        verdicts.add(verdict)
        codes |= {reason.code for reason in reasons}
        if number % 17 == 0:
            test.set_share(RAMP[number // 17], now)
    doubts = {"sample_ratio_mismatch", "inconsistent_arms", "arms_differed_before"}
    return "ship" in verdicts, "reject" in verdicts, bool(codes & doubts)


def null_rows(trials: int) -> Iterator[list[object]]:
    everything = []
    for index, (name, world) in enumerate(NULL.items()):
        results = [null_test(world, index * NULL_TRIALS + seed) for seed in range(trials)]
        everything += results
        yield [name, len(results), *map(share, zip(*results, strict=True))]
    yield ["all", len(everything), *map(share, zip(*everything, strict=True))]


def lift_with_80_percent_power(world: World, split: float) -> float:
    """For a two-sided z-test at 5% on the world's episodes, with each arm's own variance."""
    lift = 0.0
    for _ in range(50):  # the variance of clicks depends on the lift
        control = candidate = 1 + world.user_spread**2
        if world.rewards is clicks:
            control, candidate = (mean * (1 - mean) for mean in (world.mean, world.mean + lift))
        error = math.sqrt((control / (1 - split) + candidate / split) / world.episodes)
        lift = (ndtri(0.975) + ndtri(0.8)) * error
    return lift


def power_rows(trials: int) -> Iterator[list[object]]:
    """Ten looks, up to 2.5 times the units of the fixed test."""
    for name, (fixed, split) in POWER.items():
        lift = lift_with_80_percent_power(fixed, split)
        world = replace(fixed, episodes=round(2.5 * fixed.episodes), lift=lift)
        shipped_at, covered = [], []
        for seed in range(trials):
            test, when = LiveTest(world, seed, split), math.inf
            for number, now in enumerate(looks(world, 10), start=1):
                analysis, verdict, _ = look(test, now)
                if verdict == "ship":
                    when = number / 4
                    break
            found = analysis.reward.contrast.lift
            shipped_at.append(when)
            covered.append(found.low <= lift <= found.high)
        shipped = share(when <= 2.5 for when in shipped_at)
        yield [name, trials, shipped, f"{np.median(shipped_at):g} n", share(covered)]


def harm_rows(trials: int) -> Iterator[list[object]]:
    """The share moves as under `--apply`, with a look each day."""
    for name, world in HARM.items():
        raised, exposed = [], []
        for seed in range(trials):
            test = LiveTest(world, seed, RAMP[0])
            for now in looks(world, 30):
                analysis, verdict, _ = look(test, now)
                if verdict == "reject":
                    exposed.append(analysis.assigned.is_candidate.sum())
                    break
                if verdict == "ship" and test.share < 1:
                    test.set_share(RAMP[RAMP.index(test.share) + 1], now)
            raised.append(test.share > RAMP[0])
        rolled_back = f"{len(exposed) / trials:.1%}"
        yield [name, trials, rolled_back, share(raised), f"{np.median(exposed):.0f}"]


PARTS = {
    "null": (
        null_rows,
        NULL_TRIALS,
        ["A/A tests", "trials", "ever ship", "ever reject", "ever mismatch"],
    ),
    "power": (power_rows, 100, ["lift", "trials", "ship by 2.5 n", "median", "then covers"]),
    "harm": (harm_rows, 50, ["harm", "trials", "rolled back", "ever raised", "units exposed"]),
    "drift": (drift_rows, 100, ["requests", "trials", "any false alarm", "shift found"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--trials", type=int, help="of each row")
    arguments = parser.parse_args()
    for part in arguments.parts:
        rows, trials, heading = PARTS[part]
        start = time.process_time()
        show(heading, rows(arguments.trials or trials))
        print(f"{time.process_time() - start:.0f} CPU-seconds\n", flush=True)


if __name__ == "__main__":
    main()
