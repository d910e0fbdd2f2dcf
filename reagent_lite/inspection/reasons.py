"""The verdict's grounds and the warnings, in plain sentences."""

from collections.abc import Iterable, Iterator

import numpy as np

from reagent_lite.arrays import Bools
from reagent_lite.data.episodes import Episodes
from reagent_lite.inspection.design import ENDING, REWARD
from reagent_lite.inspection.findings import ActionUse, Reason
from reagent_lite.inspection.leaks import Leak
from reagent_lite.inspection.study import Study

_LITTLE_EXPLORATION = 0.08  # epsilon-greedy at 0.05 gives 0.0975
_FEW_ROWS, _FEW_REWARDS, _FEW_ENDINGS = 2_000, 200, 30


def grounds(study: Study, episodes: Episodes) -> Iterator[Reason]:
    found, share = study.effects.found, study.effects.share
    if found[REWARD]:
        yield Reason(
            code="reward_effect",
            text=f"The action changes the immediate reward: it explains {share[REWARD]:.2%} of "
            "its variance, beyond what the state does.",
        )
    if found[ENDING]:
        yield Reason(code="ending_effect", text="The action changes whether the episode ends.")
    if study.moved.any():
        yield _through_state(study)
    if study.changes_later_rewards:
        text = "The action changes the rewards of later steps."
        if not study.matters_to.any():
            text += (
                " No feature is found to carry that effect, and a policy can only use what the "
                "state shows: consider logging recent actions as features."
            )
        yield Reason(code="later_reward_effect", text=text)
    if episodes.rows == len(episodes) and not (episodes.next_state >= 0).any():
        yield Reason(code="one_step", text="Every episode is one step, so nothing comes later.")
    elif study.verdict == "bandit":
        yield Reason(
            code="no_later_effect",
            text="No effect on later rewards or on the ending is found, so gamma=0 should do as "
            "well as planning ahead, and is easier to learn and to evaluate.",
        )
    if study.verdict == "no_signal":
        text = "No effect of the action on any reward or on the ending is found."
        if np.ptp(episodes.reward):
            text += (
                f" It explains at most about {study.effects.high[REWARD]:.2%} of the variance of "
                "the immediate reward, in any way that these models can see."
            )
        yield Reason(code="no_effect", text=text + " A learner would have little to go on.")


def _through_state(study: Study) -> Reason:
    def named(blocks: Bools) -> str:
        return _listed(map(study.design.name, np.flatnonzero(blocks).tolist()))

    text = f"The action changes {named(study.moved)} in the next state"
    if not study.matters_to.any():
        text += ", but neither the reward nor the ending is found to depend on that."
        return Reason(code="state_effect_unused", text=text)
    if (further := study.downstream & ~study.moved).any():
        text += f", and through that {named(further)}"
    what = " and ".join(np.array(["the reward", "the ending"])[study.matters_to])
    if study.only_a_sign:
        text += (
            f". That predicts {what}, but only as a sign of something that is not logged: "
            "when the action moves it, nothing follows."
        )
        return Reason(code="state_only_a_sign", text=text)
    return Reason(code="state_effect", text=f"{text}, which matters to {what} of later steps.")


def warnings(
    study: Study, episodes: Episodes, leaks: list[Leak], actions: list[ActionUse]
) -> Iterator[Reason]:
    def warning(code: str, text: str) -> Reason:
        return Reason(code=code, text=text, warning=True)

    for leak in leaks:
        yield warning(
            "leak",
            f"{study.design.name(leak.block)} seems to leak {leak.outcome}: alone it explains "
            f"{leak.share:.0%} of it, and tells nothing else. If it is only known after the "
            "action, take it out of the state. If it is known before, pass it to --trust.",
        )
    if study.foreteller is not None:
        yield warning(
            "propensities_contradicted",
            f"{study.design.name(study.foreteller)} predicts the action beyond what the logged "
            "propensities allow. Either they are wrong or it was recorded after the action. "
            "Estimated ones are used here.",
        )
    if study.logger.exploration < _LITTLE_EXPLORATION:
        yield warning(
            "little_exploration",
            f"Only {study.logger.exploration:.1%} of the variation that actions could have is "
            "left to chance, so the logs say little about what other actions would do, and an "
            "effect may go unseen. Log with more exploration.",
        )
    if rare := [f"{use.action!r} ({use.taken:,} rows)" for use in actions if use.rare]:
        yield warning(
            "rare_actions",
            f"Some actions were seldom taken where they were possible: {_listed(rare)}. "
            "Their values will be guesses.",
        )
    commonest = np.unique(episodes.reward, return_counts=True)[1].max()
    if commonest == episodes.rows:
        yield warning(
            "constant_reward",
            f"Every reward is {episodes.reward[0]:g}, so "
            + ("only an episode's length counts." if episodes.reward[0] else "nothing is earned."),
        )
        lengths = np.diff(episodes.offsets)
        early = np.count_nonzero(episodes.terminal & (lengths < lengths.max()))
        if episodes.reward[0] and early < _FEW_ENDINGS:
            yield warning(
                "few_endings",
                f"Only {early} episodes end before the longest one does, which is little to learn "
                "from: an effect on the ending may go unseen.",
            )
    elif (unusual := episodes.rows - commonest) < _FEW_REWARDS <= commonest:
        yield warning(
            "few_rewards",
            f"Only {unusual} rows have a reward other than the usual one, so only a very large "
            "effect could be seen.",
        )
    if episodes.rows < _FEW_ROWS:
        yield warning("few_rows", f"With {episodes.rows:,} rows, only large effects can be seen.")
    if study.logger.estimated:
        yield Reason(
            code="estimated_propensities",
            text="The logger's choices were modelled from the state. If it saw something that is "
            "not logged, that thing's effect may pass for the action's.",
        )


def _listed(names: Iterable[str]) -> str:
    *first, last = everything = list(names)
    if len(everything) > 6:
        return f"{', '.join(first[:5])} and {len(everything) - 5} more"
    return f"{', '.join(first)} and {last}" if first else last
