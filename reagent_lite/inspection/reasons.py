"""The reasons for a verdict, and the warnings, in plain sentences."""

from collections.abc import Iterator

import numpy as np

from reagent_lite.arrays import Bools
from reagent_lite.data.episodes import Episodes
from reagent_lite.inspection.analysis import Analysis
from reagent_lite.inspection.design import ENDING, OUTCOMES, REWARD
from reagent_lite.inspection.findings import ActionUse, Memory, Reason, Verdict
from reagent_lite.inspection.leaks import Leak

_LITTLE_EXPLORATION = 0.08  # epsilon-greedy at 0.05 gives 0.0975
_FEW_ROWS, _FEW_REWARDS, _FEW_ENDINGS = 2_000, 200, 30


def verdict_reasons(analysis: Analysis, episodes: Episodes) -> Iterator[Reason]:
    found = analysis.on_outcomes.found
    share, _, high = analysis.on_outcomes.shares[:, REWARD]
    if found[REWARD]:
        yield Reason(
            code="reward_effect",
            text=f"The action changes the immediate reward: it explains {share:.2%} of its "
            "variance, beyond what the state does.",
        )
    if found[ENDING]:
        yield Reason(code="ending_effect", text="The action changes whether the episode ends.")
    if analysis.moved.any():
        yield _state_effect(analysis)
    if analysis.changes_later_rewards:
        text = "The action changes the rewards of later steps."
        if not analysis.mediated:
            text += (
                " No feature is found to carry that effect, so a policy needs the recent actions "
                "to use it: as its history, or logged as features."
            )
        yield Reason(code="later_reward_effect", text=text)
    if episodes.rows == len(episodes) and not (episodes.next_state >= 0).any():
        yield Reason(code="one_step", text="Every episode is one step, so nothing comes later.")
    elif analysis.verdict == "bandit":
        yield Reason(
            code="no_later_effect",
            text="No effect on later rewards or on the ending is found, so planning ahead should "
            "gain nothing. Set one_step=true to learn and evaluate each decision on its own.",
        )
    if analysis.verdict == "no_signal":
        text = "No effect of the action on any reward or on the ending is found."
        if np.ptp(episodes.reward):
            text += (
                f" It explains at most about {high:.2%} of the variance of the immediate reward, "
                "in any way that these models can see."
            )
        yield Reason(code="no_effect", text=text + " A learner would have little to go on.")


def _state_effect(analysis: Analysis) -> Reason:
    def named(groups: Bools) -> str:
        return _listed([analysis.design.name(group) for group in np.flatnonzero(groups).tolist()])

    text = f"The action changes {named(analysis.moved)} in the next state"
    if not analysis.mediated:
        text += ", but neither the reward nor the ending is found to depend on that."
        return Reason(code="state_effect_unused", text=text)
    indirect = analysis.downstream & ~analysis.moved
    if indirect.any():
        text += f", and through that {named(indirect)}"
    outcomes = _listed([f"the {OUTCOMES[outcome]}" for outcome in analysis.mediated])
    if analysis.is_proxy:
        text += (
            f". That predicts {outcomes}, but only as a proxy of something that is not logged: "
            "when the action changes it, no effect follows."
        )
        return Reason(code="state_only_a_sign", text=text)
    return Reason(code="state_effect", text=f"{text}, which matters to {outcomes} of later steps.")


def memory_reasons(memory: Memory | None, verdict: Verdict, history_steps: int) -> Iterator[Reason]:
    """`history_steps` is the setting that was given."""
    if memory is None:
        return
    text = (
        f"The features are not a Markov state: earlier steps explain a further "
        f"{memory.explained:.1%} of the variance of {memory.target}."
    )
    if history_steps >= memory.history_steps:
        yield Reason(code="hidden_state", text=f"{text} history.steps={history_steps} covers them.")
        return
    text += f" Train with history.steps={memory.history_steps}, so that the policy sees them."
    if verdict == "bandit":
        text += " That needs whole episodes, so then leave out one_step."
    yield _warning("hidden_state", text)


def warning_reasons(
    analysis: Analysis, episodes: Episodes, leaks: list[Leak], actions: list[ActionUse]
) -> Iterator[Reason]:
    design, behavior = analysis.design, analysis.behavior
    for leak in leaks:
        yield _warning(
            "leak",
            f"{design.name(leak.group)} seems to leak {leak.outcome}: alone it explains "
            f"{leak.share:.0%} of its variance. If it is only known after the action, take it out "
            "of the state. If it is known before, pass it to --trust (`trust` in Python).",
        )
    if analysis.imbalanced is not None:
        yield _warning(
            "propensities_contradicted",
            f"The logged propensities fail a balance test: {design.name(analysis.imbalanced)} "
            "predicts the action beyond what they allow. Either they are wrong or it was recorded "
            "after the action. Estimated propensities are used here.",
        )
    if behavior.exploration < _LITTLE_EXPLORATION:
        yield _warning(
            "little_exploration",
            f"The behavior policy is nearly deterministic, with {behavior.exploration:.1%} of a "
            "uniform policy's randomness. The logs say little about what other actions would do, "
            "and an effect may go unseen. Log with more exploration.",
        )
    if rare := [f"{use.action!r} ({use.taken:,} rows)" for use in actions if use.rare]:
        yield _warning(
            "rare_actions",
            f"Some actions were seldom taken where they were possible: {_listed(rare)}. "
            "Their values will be poorly estimated.",
        )
    yield from _too_little_data(episodes)
    if behavior.estimated:
        yield Reason(
            code="estimated_propensities",
            text="The behavior policy was estimated from the state. If it used something that is "
            "not logged, that confounder's effect may pass for the action's.",
        )


def _too_little_data(episodes: Episodes) -> Iterator[Reason]:
    rewards, counts = np.unique(episodes.reward, return_counts=True)
    unusual = episodes.rows - counts.max()
    if not rewards.any():
        yield _warning("constant_reward", "Every reward is 0, so nothing is earned.")
    elif len(rewards) == 1:
        text = f"Every reward is {rewards[0]:g}, so only an episode's length counts."
        yield _warning("constant_reward", text)
        lengths = np.diff(episodes.offsets)
        early = np.count_nonzero(episodes.terminal & (lengths < lengths.max()))
        if early < _FEW_ENDINGS:
            yield _warning(
                "few_endings",
                f"Only {early} episodes end before the longest one does, which is little to learn "
                "from: an effect on the ending may go unseen.",
            )
    elif unusual < _FEW_REWARDS <= counts.max():
        yield _warning(
            "few_rewards",
            f"Only {unusual} rows have a reward other than the usual one, so only a very large "
            "effect could be seen.",
        )
    if episodes.rows < _FEW_ROWS:
        yield _warning("few_rows", f"With {episodes.rows:,} rows, only large effects can be seen.")


def _warning(code: str, text: str) -> Reason:
    return Reason(code=code, text=text, warning=True)


def _listed(names: list[str]) -> str:
    if len(names) > 6:
        return f"{', '.join(names[:5])} and {len(names) - 5} more"
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
