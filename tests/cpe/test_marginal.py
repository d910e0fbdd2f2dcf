"""Policies far from the behavior policy: marginalized DR, the Markov check, and their gate."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from pytest import approx

import reagent_lite as rl
from benchmarks import cpe_worlds
from benchmarks.cpe_accuracy import as_arrays, report_on_arrays
from benchmarks.cpe_problems import states_in, with_column
from reagent_lite.arrays import offsets_of
from reagent_lite.cpe import estimators, markov
from reagent_lite.cpe.assess import Logs, TargetPolicy, assess
from reagent_lite.cpe.fqe import choose_history
from reagent_lite.cpe.memory import MemoryTerm
from reagent_lite.cpe.problem import build_problem
from reagent_lite.cpe.samples import Sample, Values
from reagent_lite.cpe.weights import ImportanceWeights, Trajectories
from reagent_lite.data.history import Arrivals
from reagent_lite.envs.finite import FiniteMdp, random_mdp
from reagent_lite.settings import load_settings
from tests.cpe.cases import GAMMA, codes, logs_for, near, report_on

LONG = random_mdp(1, states=6, actions=3, mean_length=25)
UNIFORM = LONG.uniform_policy()
GREEDY = LONG.best_policy(GAMMA)
NEAR = 0.92 * UNIFORM + 0.08 * GREEDY
ENDLESS = replace(LONG, endings=np.zeros((6, 3)), rewards=LONG.rewards + 2)


def all_codes(report):
    return {reason.code for reason in report.reasons}


def episode_of(logs):
    return np.cumsum(logs["sequence_number"].to_numpy() == 0) - 1


def with_features(logs, **columns):
    features = pa.StructArray.from_arrays(list(columns.values()), list(columns))
    return with_column(logs, "state_features", features)


def assessed(logs, settings=None, *, baseline=None, copies=1, **changes):
    """The report, with `changes` made to the episodes' arrays."""
    episodes, target, normalization = as_arrays(logs)
    everything = Logs(replace(episodes, **changes), np.ones(len(episodes), bool), normalization)
    if baseline is not None:
        baseline = TargetPolicy(baseline[states_in(logs)].ravel(), name="rule")
    settings = load_settings({"gamma": GAMMA} | (settings or {}))
    return next(assess(everything, [TargetPolicy(target)] * copies, baseline, settings)).report


@pytest.fixture(scope="module")
def far_logs():
    return logs_for(GREEDY, mdp=LONG, episodes=800)


class TestFormulas:
    """Against the formulas in docs/evaluation.md, written as loops."""

    rng = np.random.default_rng(0)
    layout = Trajectories.of(
        offsets_of(np.array([1, 7, 3, 12])), rng.uniform(0.5, 1, 23), rng.uniform(1, 3, 4)
    )
    ratio, state_ratio = rng.uniform(0.1, 2, (2, 23))
    reward, q, v = rng.normal(size=(3, 23))
    values = Values(q, v, state_ratio=state_ratio)
    sample = Sample(layout, reward, ImportanceWeights(layout, np.log(ratio)), values)

    def value_under(self, weight):
        layout = self.layout
        return (
            layout.sample_weight @ self.v[layout.first]
            + layout.row_weight @ (weight * self.sample.residual)
        ) / 4

    def test_mdr(self):
        expected = self.value_under(self.state_ratio * self.ratio)
        assert estimators.mdr(self.sample).value == approx(expected)

    @pytest.mark.parametrize("lags", [1, 2, 3, 5, 8, 40])
    def test_mdr_memory(self, lags):
        step, discount = self.layout.step, self.layout.discount
        plain = self.state_ratio * self.ratio
        memory = np.zeros(23)
        for t in range(23):
            for j in range(t - min(lags - 1, step[t]), t + 1):
                received = discount[j - 1] * plain[j - 1] if step[j] else 1.0
                surplus = received - self.state_ratio[j]
                memory[t] += self.ratio[t] * discount[j:t].prod() * surplus / 2
            for j in range(t - min(lags, step[t]), t):
                memory[t] += plain[t] * discount[j:t].prod() * (self.ratio[j] - 1) / 2
        memory -= plain * (self.layout.row_weight @ memory) / (self.layout.row_weight @ plain)
        found = estimators.mdr_memory(replace(self.sample, memory_lags=lags))
        assert found.value == approx(self.value_under(plain + memory))

    def test_single_lags_add_up_to_their_window(self):
        term = MemoryTerm(replace(self.layout, discount=np.ones(23)), self.ratio, self.reward)
        sums = np.cumsum([bias.value for bias in term.single_lags()])
        assert sums == approx([term.over(lags).value for lags in range(1, 12)])


class TestMarkovState:
    @pytest.mark.parametrize("shift", [0, -2])
    @pytest.mark.slow
    def test_a_far_better_policy_ships_and_a_far_worse_one_is_rejected(self, shift):
        mdp = replace(LONG, endings=np.full((6, 3), 0.04), rewards=LONG.rewards + shift)
        worst = replace(mdp, rewards=-mdp.rewards).best_policy(GAMMA)
        for target, verdict in ((mdp.best_policy(GAMMA), "ship"), (worst, "reject")):
            report = report_on(logs_for(target, mdp=mdp, episodes=2500))
            assert (report.verdict, report.evidence) == (verdict, "marginal_weights")
            assert report.headline.estimator == "mdr_memory"
            assert near(report.headline, mdp.value(target, GAMMA), 2.0)
            assert report.diagnostics.markov.history_steps == 0

    @pytest.mark.slow
    def test_the_report_says_what_it_assumes(self, far_logs):
        report = report_on(far_logs)
        assert all_codes(report) == {"lift_above_minimum", "marginal_weights"}
        assert "Markov" in report.caveats["mdr"] and "mdr_memory" not in report.caveats
        assert near(report.estimates["mdr"], LONG.value(GREEDY, GAMMA), 0.5)
        assert "Markov check" in report._repr_html_()

    def test_assume_markov_lets_the_plain_interval_decide(self, far_logs):
        bar = {"gate.min_lift": 0.92 * (LONG.value(GREEDY, GAMMA) - LONG.value(UNIFORM, GAMMA))}
        assert codes(report_on(far_logs, bar)) == {"lift_uncertain"}
        vouched = report_on(far_logs, bar | {"gate.assume_markov": True})
        assert (vouched.verdict, vouched.headline.estimator) == ("ship", "mdr")
        assert vouched.diagnostics.opted_in == ["gate.assume_markov"]

    def test_per_decision_weights_decide_where_they_suffice(self):
        logs = logs_for(0.85 * UNIFORM + 0.15 * GREEDY, mdp=LONG, episodes=800)
        report = report_on(logs, {"gate.assume_markov": True})
        assert (report.verdict, report.evidence) == ("ship", "importance_weights")
        assert report.diagnostics.opted_in == []

    def test_a_clearer_lift_pays_for_more_lags(self, far_logs):
        lift = LONG.value(GREEDY, GAMMA) - LONG.value(UNIFORM, GAMMA)
        narrow = report_on(far_logs, {"gate.min_lift": 0.95 * lift}).diagnostics.markov
        assert narrow.memory_lags == 2 < report_on(far_logs).diagnostics.markov.memory_lags

    def test_one_decision_has_no_memory_and_no_other_evidence(self):
        bandit = replace(LONG, endings=np.ones((6, 3)))
        report = report_on(logs_for(GREEDY, mdp=bandit, episodes=200))
        assert (report.evidence, report.diagnostics.markov) == ("model", None)
        assert report.estimates["mdr_memory"].value == approx(report.estimates["dr"].value)

    @pytest.mark.parametrize(("target", "episodes"), [(UNIFORM, 60), (GREEDY, 60), (NEAR, 110)])
    def test_marginal_weights_do_not_make_up_for_few_episodes(self, target, episodes):
        report = report_on(logs_for(target, mdp=LONG, episodes=episodes))
        assert report.verdict == "hold" and "low_effective_sample_size" in codes(report)

    def test_a_horizon(self, far_logs):
        report = report_on(far_logs, {"cpe.horizon": 8})
        assert (report.verdict, report.evidence) == ("ship", "marginal_weights")
        assert near(report.headline, LONG.value(GREEDY, GAMMA, 8), 1.5)

    def test_time_discounts(self, far_logs):
        report = assessed(far_logs, {"time_unit": 1}, time_diff=np.full(len(far_logs), 2.0))
        assert report.verdict == "ship" and near(report.headline, LONG.value(GREEDY, GAMMA**2), 1.0)

    def test_a_clock_that_runs_backward_discounts_nothing(self, far_logs):
        episodes = as_arrays(far_logs)[0]
        backward = replace(episodes, time_diff=np.full(episodes.rows, -3.0))
        assert set(backward.discounts(0.9, time_unit=1)) == {0, 1}

    @pytest.mark.slow
    def test_episodes_that_were_sampled_by_their_reward(self):
        logs = logs_for(GREEDY, mdp=LONG, episodes=4000)
        episode = episode_of(logs)
        weight = np.where(np.bincount(episode, logs["reward"].to_numpy()) > 0, 3.0, 1.0)
        kept = np.random.default_rng(1).random(4000) < 1 / weight
        report = assessed(logs.filter(kept[episode]), sample_weight=weight[kept])
        assert report.verdict == "ship" and report.diagnostics.markov.history_steps == 0
        assert near(report.estimates["mdr"], LONG.value(GREEDY, GAMMA), 0.5)
        assert near(report.headline, LONG.value(GREEDY, GAMMA), 2.0)

    @pytest.mark.slow
    def test_copies_of_a_unit_add_no_precision(self, far_logs):
        once = assessed(far_logs).estimates["mdr"]
        units = np.tile(np.arange(800, dtype=np.uint64), 3)
        thrice = assessed(pa.concat_tables([far_logs] * 3), unit=units).estimates["mdr"]
        assert thrice.high - thrice.low == approx(once.high - once.low, rel=0.15)

    def test_a_baseline_that_is_far_too(self):
        far_logs = logs_for(GREEDY, mdp=LONG, episodes=800, seed=1)
        rule = np.eye(3)[[0] * 6]
        report = assessed(far_logs, baseline=rule)
        assert (report.verdict, report.evidence) == ("ship", "marginal_weights")
        assert near(report.lift, LONG.value(GREEDY, GAMMA) - LONG.value(rule, GAMMA), 3.0)
        same = assessed(far_logs, baseline=GREEDY)
        assert (same.verdict, same.lift.low, same.lift.high) == ("hold", 0, 0)

    def test_a_comparison_widens_the_interval(self, far_logs):
        alone, among_five = (assessed(far_logs, copies=n).lift for n in (1, 5))
        widths = among_five.high - among_five.low, alone.high - alone.low
        assert widths[0] / widths[1] == approx(2.576 / 1.96, rel=0.1)

    @pytest.mark.slow
    def test_parametric_actions(self):
        logs = logs_for(GREEDY, mdp=LONG, episodes=800, parametric=True)
        report = rl.evaluate(logs, target_column="target", settings={"gamma": GAMMA})
        assert (report.verdict, report.evidence) == ("ship", "marginal_weights")
        assert near(report.headline, LONG.value(GREEDY, GAMMA), 2.0)

    @pytest.mark.slow
    def test_the_check_keeps_its_level_despite_a_harmless_hidden_trait(self):
        rng, p_values = np.random.default_rng(0), []
        for seed in range(60):
            logs = logs_for(GREEDY, mdp=LONG, episodes=300, seed=seed)
            generosity = rng.normal(size=300)[episode_of(logs)] * (seed % 2)
            logs = with_column(logs, "reward", logs["reward"].to_numpy() + generosity)
            settings = {"gate.memory_tolerance": 0, "cpe.max_history_steps": 0}
            p_values.append(report_on(logs, settings).diagnostics.markov.p_value)
        assert np.sum(np.array(p_values) < 0.05) <= 7  # exceeded 1 time in 100 at a true 5%

    @pytest.mark.slow
    def test_the_errors_of_trees_do_not_pass_for_memory(self):
        trial = cpe_worlds.learned(cpe_worlds.regulator, seed=0, rows=10_000)
        report = report_on_arrays(trial.logs, trial.settings)
        assert (report.verdict, report.diagnostics.value_model) == ("ship", "trees")
        assert report.diagnostics.markov.history_steps == 0
        assert near(report.headline, trial.truth, 2.0)


class TestTruncation:
    logs = logs_for(ENDLESS.best_policy(0.97), mdp=ENDLESS, episodes=1000, max_steps=15)

    def test_the_logged_steps_stand_for_the_later_ones(self):
        report = report_on(self.logs, {"gamma": 0.97})
        assert report.verdict == "ship" and "value_past_cuts" in all_codes(report)
        assert report.diagnostics.past_cuts == approx(0.97**15, abs=0.03)
        assert near(report.headline, ENDLESS.value(ENDLESS.best_policy(0.97), 0.97), 10.0)

    @pytest.mark.slow
    def test_but_not_if_the_features_show_an_age(self):
        aged = with_features(
            self.logs, state=states_in(self.logs), age=self.logs["sequence_number"].to_numpy()
        )
        (reason,) = [each for each in report_on(aged, {"gamma": 0.97}).reasons if each.blocks]
        assert reason.code == "value_past_cuts" and "different question" in reason.text

    @pytest.mark.slow
    def test_nor_if_the_whole_lift_comes_later(self):
        """Investing costs now, and once in twenty steps it pays off for good."""
        invest = FiniteMdp(
            transitions=np.array([[[1, 0], [0.95, 0.05]], [[0, 1], [0, 1]]]),
            rewards=np.array([[1.0, 0.0], [3.0, 3.0]]),
            endings=np.zeros((2, 2)),
            mask=np.ones((2, 2), dtype=bool),
            start=np.array([1.0, 0]),
        )
        behavior = np.array([[0.8, 0.2], [0.5, 0.5]])
        target = np.array([[0.0, 1], [0.5, 0.5]])
        logs = logs_for(target, mdp=invest, behavior=behavior, episodes=8000, max_steps=10)
        report = report_on(logs, {"gamma": 0.98, "gate.assume_markov": True})
        assert report.lift.low > 0 and codes(report) == {"value_past_cuts"}


def hidden_stock(levels, cost):
    """Action 1 earns 0.5 more and adds to a stock, which action 0 drains. A full one costs this."""
    stock = np.arange(levels)
    after = np.column_stack([stock - 1, stock + 1]).clip(0, levels - 1)
    return FiniteMdp(
        transitions=np.eye(levels)[after],
        rewards=1 + np.array([0, 0.5]) - cost * stock[:, None] / (levels - 1),
        endings=np.full((levels, 2), 0.04),
        mask=np.ones((levels, 2), dtype=bool),
        start=np.eye(levels)[0],
        reward_noise=0.5,
    )


def always_pushes(mdp, episodes=1500, *, behavior=0.5):
    """Logs that do not show the stock, the policy's true value, and its true lift."""
    target, usual = (np.tile([1 - p, p], (len(mdp.start), 1)) for p in (1.0, behavior))
    logs = logs_for(target, mdp=mdp, behavior=usual, episodes=episodes)
    truth = mdp.value(target, GAMMA)
    return with_features(logs, blank=np.zeros(len(logs))), truth, truth - mdp.value(usual, GAMMA)


class TestHiddenState:
    def test_the_plain_estimator_would_ship_a_worse_policy(self):
        logs, _, lift = always_pushes(hidden_stock(4, cost=1.0))
        vouched = report_on(logs, {"gate.assume_markov": True, "gate.min_counted_share": 0})
        assert lift < 0 and vouched.verdict == "ship" and "hidden_state" in all_codes(vouched)
        report = report_on(logs, {"cpe.max_history_steps": 0})
        assert (report.verdict, codes(report)) == ("hold", {"hidden_state"})
        assert report.diagnostics.markov.p_value < 1e-6 and report.lift.value < 0

    @pytest.mark.parametrize(("cost", "verdict"), [(0.2, "ship"), (1.0, "reject")])
    @pytest.mark.slow
    def test_history_features_mend_a_short_memory(self, cost, verdict):
        logs, truth, _ = always_pushes(hidden_stock(2, cost), 3000)
        report = report_on(logs)
        check = report.diagnostics.markov
        assert check.p_value_without_history < 1e-3 and check.passed and check.history_steps <= 4
        assert report.verdict == verdict and near(report.estimates["mdr"], truth, 0.6)

    @pytest.mark.slow
    def test_a_guarded_metric_is_checked_too(self):
        costly, _, _ = always_pushes(hidden_stock(4, cost=1.0))
        logs, _, _ = always_pushes(hidden_stock(4, cost=0.0))
        metrics, no_refit = {"goodwill": costly["reward"].to_numpy()}, {"cpe.max_history_steps": 0}
        assert assessed(logs, no_refit, metrics=metrics).verdict == "ship"
        guarded = assessed(logs, no_refit | {"gate.guardrails": {"goodwill": 0}}, metrics=metrics)
        assert "hidden_state" in codes(guarded)

    def test_a_behavior_policy_that_sees_more_than_the_features(self):
        """It pushes mostly in the good hidden state, which makes a useless push look good."""
        mdp = replace(hidden_stock(2, cost=0), transitions=np.full((2, 2, 2), 0.5))
        mdp = replace(mdp, rewards=np.array([[0.0, -0.1], [2.0, 1.9]]), start=np.full(2, 0.5))
        target = np.tile([0.0, 1], (2, 1))
        logs = logs_for(target, mdp=mdp, behavior=np.array([[0.8, 0.2], [0.2, 0.8]]))
        report = report_on(with_features(logs, blank=np.zeros(len(logs))))
        truth = mdp.value(target, GAMMA)
        assert report.estimates["dm"].value > truth + 3 and near(
            report.estimates["mdr"], truth, 0.7
        )
        assert report.verdict != "ship"

    def test_actions_that_do_harm_only_together(self):
        """The step after six pushes in a row costs 2, which one logged row in 64 shows."""
        mdp = hidden_stock(7, cost=0)
        mdp.transitions[:, 0] = np.eye(7)[0]
        mdp.rewards[6] -= 2
        logs, _, lift = always_pushes(replace(mdp, reward_noise=2.0), 800)
        report = report_on(logs, {"cpe.max_history_steps": 0})
        assert lift < 0 < report.estimates["mdr"].low - report.logged.high
        assert "hidden_state" in codes(report) and report.diagnostics.markov.longest_run >= 6
        unchecked = report_on(logs, {"gate.markov_level": 0})
        assert unchecked.verdict == "hold" and unchecked.diagnostics.markov.stressed_lift[0] < 0

    def test_signs_that_pass_the_check_block_a_verdict_that_they_would_reverse(self):
        mdp = hidden_stock(9, cost=0)
        mdp.transitions[:, 0] = np.eye(9)[0]
        mdp.rewards[8] -= 1
        logs, truth, lift = always_pushes(mdp)
        report = report_on(logs, {"gate.markov_level": 0})
        assert lift < 0 < report.lift.value and codes(report) == {"possible_hidden_state"}
        assert report.lift.low == approx(report.diagnostics.markov.stressed_lift[0])
        assert report.headline.low < truth < report.estimates["mdr"].low

    @pytest.mark.parametrize(("limits", "sign"), [("gate.guardrails", 1), ("gate.ceilings", -1)])
    def test_such_signs_in_a_metric_block_its_limit(self, limits, sign):
        mdp = hidden_stock(9, cost=0)
        mdp.transitions[:, 0] = np.eye(9)[0]
        mdp.rewards[8] -= 1
        logs, _, _ = always_pushes(mdp)
        changes = {
            "reward": np.asarray(logs["action"].to_pylist(), dtype=float),
            "metrics": {"goodwill": sign * logs["reward"].to_numpy()},
        }
        report = assessed(logs, {"gate.markov_level": 0, limits: {"goodwill": 0}}, **changes)
        # The metric's interval covers its stressed lift, so the limit does not count as met either.
        assert codes(report) == {"possible_hidden_state", limits.removeprefix("gate.")[:-1]}
        assert all("'goodwill'" in reason.text for reason in report.reasons if reason.blocks)
        assert assessed(logs, {"gate.markov_level": 0}, **changes).verdict == "ship"

    @pytest.mark.slow
    def test_a_refit_does_not_erase_what_the_first_check_found(self, monkeypatch):
        """The second check is blind here, as it is where trees keep a bias within their leaves."""
        examine, calls = markov._examine, []

        def blind_the_second_time(*arguments):
            calls.append(examine(*arguments))
            if len(calls) == 1:
                return calls[0]
            return replace(calls[1], stressed=np.array([[1.0, 0.0]]))

        monkeypatch.setattr(markov, "_examine", blind_the_second_time)
        check = report_on(always_pushes(hidden_stock(2, cost=1.0))[0]).diagnostics.markov
        assert check.history_steps and check.stressed_lift[0] < 0

    def test_states_that_the_logs_barely_reach(self):
        """The stock is visible, and is free as far as the logs go, which is not far."""
        mdp = hidden_stock(30, cost=0)
        mdp.rewards[12:] = -50
        target, behavior = (np.tile([1 - p, p], (30, 1)) for p in (1.0, 0.25))
        logs = logs_for(target, mdp=mdp, behavior=behavior, episodes=1000)
        report = report_on(logs, {"gate.min_effective_sample_size": 8})
        assert mdp.value(target, GAMMA) < 0 < report.estimates["dm"].value
        assert report.evidence == "marginal_weights" and "rarely_logged_states" in codes(report)

    @pytest.mark.slow
    def test_but_nothing_lies_beyond_a_capacity(self):
        target, behavior = (np.tile([1 - p, p], (6, 1)) for p in (1.0, 0.25))
        logs = logs_for(target, mdp=hidden_stock(6, cost=0), behavior=behavior, episodes=3000)
        assert np.mean(states_in(logs) == 5) < 0.005 and report_on(logs).diagnostics.edge_share == 0


class TestHistoryFeatures:
    """A hidden type sets the rewards, so they are what best explains the residuals."""

    logs = logs_for(GREEDY, mdp=LONG, episodes=300)
    ratio = GREEDY[states_in(logs), logs["action"].to_numpy().astype(int)] * 3
    reward = np.random.default_rng(0).normal(size=300)[episode_of(logs)]

    def features(self, reward, **changes):
        episodes, target, normalization = as_arrays(with_column(self.logs, "reward", reward))
        episodes, everything = replace(episodes, **changes), np.ones(len(episodes), dtype=bool)
        problem = build_problem(episodes, everything, [target], normalization, load_settings())
        return choose_history(problem, [reward], [self.ratio], steps=2).features(problem)

    def shows_last_reward(self, features, reward):
        later = np.flatnonzero(self.logs["sequence_number"].to_numpy() > 0)
        inputs, last = np.column_stack([np.ones(len(later)), features[later]]), reward[later - 1]
        return np.allclose(inputs @ np.linalg.lstsq(inputs, last)[0], last, atol=1e-4)

    def test_an_earlier_reward_is_used(self):
        assert self.shows_last_reward(self.features(self.reward), self.reward)

    def test_but_not_one_that_depends_on_the_next_action(self):
        leaky = self.reward + 0.2 * np.roll(self.ratio, -1)
        assert not self.shows_last_reward(self.features(leaky), leaky)

    def test_nor_before_it_has_arrived(self):
        rows, reward = len(self.logs), self.reward + np.random.default_rng(1).random(len(self.logs))
        decided = np.arange(rows, dtype=float)
        late = Arrivals(decided, np.arange(rows + 1), np.full(rows, 1.5), reward)
        assert not self.shows_last_reward(self.features(reward, arrivals=late), reward)


class TestHeavyWeights:
    bandit = replace(LONG, endings=np.ones((6, 3)))

    def report(self, target, reward):
        """The first row has a weight of about 130, and this reward."""
        logs = logs_for(target, mdp=self.bandit, episodes=2000)
        chances, rewards = (logs[n].to_numpy().copy() for n in ("action_probability", "reward"))
        chances[0] = target[states_in(logs)[0], int(logs["action"][0].as_py())] / 130
        rewards[0] = reward
        return report_on(
            with_column(with_column(logs, "action_probability", chances), "reward", rewards)
        )

    def test_a_verdict_that_holds_without_the_heaviest_episode_stands(self):
        report = self.report(0.5 * UNIFORM + 0.5 * self.bandit.best_policy(0), reward=1.0)
        assert report.diagnostics.largest_weight_share > 0.05
        assert report.verdict == "ship" and "heavy_weights" in all_codes(report)

    def test_a_verdict_that_rests_on_it_does_not(self):
        report = self.report(UNIFORM, reward=50.0)
        assert report.lift.value > 2 and "heavy_weights" in codes(report)
