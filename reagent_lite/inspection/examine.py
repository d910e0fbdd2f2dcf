"""From episodes to an inspection."""

from collections.abc import Collection

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.data.episodes import Episodes
from reagent_lite.inspection import reasons
from reagent_lite.inspection.actions import Usage, describe_actions, logged_logger
from reagent_lite.inspection.design import ENDING, OUTCOMES, REWARD, make_design
from reagent_lite.inspection.findings import (
    ActionUse,
    Effect,
    FeatureFindings,
    Fit,
    Inspection,
    Reason,
)
from reagent_lite.inspection.leaks import Leak, find_leaks
from reagent_lite.inspection.model import seeded
from reagent_lite.inspection.study import Study, study
from reagent_lite.normalization import Normalization
from reagent_lite.timeline import Manifest

_OUTCOME_NAMES = ("reward", "ending", "next_reward", "later_rewards")


def examine(
    episodes: Episodes,
    normalization: Normalization,
    distribution: Floats | None,
    *,
    trusted: Collection[str],
    manifest: Manifest,
    seed: int,
) -> Inspection:
    """`distribution` is the logger's chance of each candidate of each row, if that is known."""
    rng = np.random.default_rng(seed)
    with seeded(seed):
        actions = describe_actions(episodes, normalization, rng)
        logged = logged_logger(episodes, actions, distribution)
        design = make_design(episodes, normalization, actions, rng)
        leaks = find_leaks(design, episodes, actions.taken, trusted)

        def without(left_out: list[Leak]) -> Study:
            blocks = np.isin(np.arange(design.blocks), [leak.block for leak in left_out])
            return study(design, blocks, actions, logged, rng)

        # A leak would hide the action's effect on its outcome. But a feature that only looks like
        # one, because the reward is a function of it, may be the very state that actions change.
        result = without(leaks)
        certain = [leak for leak in leaks if not leak.may_be_a_cause]
        if certain != leaks and result.verdict != "sequential" and design.has_next_row.any():
            second = without(certain)
            result = second if second.verdict == "sequential" else result
        features = _features(result, leaks)
        fit = _fit(result)

    effects = result.effects
    uses = [_use(each, episodes.schema.action_kind != "continuous") for each in actions.usage]
    return Inspection(
        verdict=result.verdict,
        reasons=[
            *reasons.grounds(result, episodes),
            *reasons.warnings(result, episodes, leaks, uses),
            *(Reason(code="timeline", text=text, warning=True) for text in manifest.warnings),
        ],
        features={
            each.name: features.get(each.name, FeatureFindings()) for each in normalization.state
        },
        effects={
            name: Effect(
                value=effects.share[i],
                low=effects.low[i],
                high=effects.high[i],
                found=effects.found[i],
            )
            for i, name in enumerate(_OUTCOME_NAMES)
            if design.targets[:, i].any()
        },
        fit=fit,
        action_kind=episodes.schema.action_kind,
        actions=uses,
        exploration=min(result.logger.exploration, 1),
        propensities="estimated" if result.logger.estimated else "logged",
        rows=episodes.rows,
        episodes=len(episodes),
        rows_in_logs=manifest.counts.transitions,
    )


def _use(usage: Usage, is_choice: bool) -> ActionUse:
    rare = is_choice and usage.if_uniform > 0 and usage.taken < max(30, usage.if_uniform / 10)
    return ActionUse(**usage._asdict(), rare=rare)


def _features(result: Study, leaks: list[Leak]) -> dict[str, FeatureFindings]:
    importance, effects = result.influence.importance(), result.effects
    bounds = (importance.value + np.outer([0, -1.96, 1.96], importance.error)).clip(0)
    for leak in leaks:
        bounds[:, leak.block] = leak.share  # the model was not shown it
    leaked = {leak.block: leak.outcome for leak in leaks}
    return {
        name: FeatureFindings(
            importance=bounds[0, block],
            importance_low=bounds[1, block],
            importance_high=bounds[2, block],
            action_sensitivity=effects.share[OUTCOMES + block],
            action_sensitivity_low=effects.low[OUTCOMES + block],
            action_sensitivity_high=effects.high[OUTCOMES + block],
            moved=effects.found[OUTCOMES + block],
            leaks=leaked.get(block),
        )
        for block, name in enumerate(result.design.features)
    }


def _fit(result: Study) -> dict[str, Fit]:
    design, fits = result.design, {}
    means, variances = result.world.mean(), result.world.variance()
    changes = OUTCOMES + np.arange(design.edges[len(design.features)])
    for name, columns in (("reward", [REWARD]), ("ending", [ENDING]), ("next_state", changes)):
        rows = ~np.isnan(design.targets[:, columns]).any(axis=1)
        actual, mean, variance = (
            each[:, columns][rows] for each in (design.targets, means, variances)
        )
        if not actual.size or actual.var(axis=0).max() < 1e-3:
            continue
        usual, squared = actual.var(axis=0) + 1e-8, np.square(actual - mean)
        if name == "ending":
            ended = actual > 0
            chance = (ended.mean() + mean * design.outcome_scale[ENDING]).clip(1e-3, 1 - 1e-3)
            gains = np.log(
                np.where(ended, chance / ended.mean(), (1 - chance) / (1 - ended.mean()))
            )
        else:
            gains = (np.log(usual / variance) + 1 - squared / variance) / 2
        fits[name] = Fit(
            explained=1 - squared.mean(axis=0).sum() / usual.sum(),
            log_likelihood_gain=gains.mean(axis=0) @ usual / usual.sum(),
        )
    return fits
