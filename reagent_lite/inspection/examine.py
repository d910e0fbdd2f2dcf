"""From episodes to an inspection: screen for leaks, analyze the rest, and report."""

from collections.abc import Collection

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.data.episodes import Episodes
from reagent_lite.inspection.analysis import Analysis, permutation_importance
from reagent_lite.inspection.behavior import logged_behavior
from reagent_lite.inspection.design import ENDING, OUTCOMES, REWARD, make_design
from reagent_lite.inspection.findings import Effect, FeatureFindings, Fit, Inspection, Reason
from reagent_lite.inspection.leaks import Leak, find_leaks
from reagent_lite.inspection.markov import check_markov
from reagent_lite.inspection.models import ActionModel, fitting
from reagent_lite.inspection.reasons import memory_reasons, verdict_reasons, warning_reasons
from reagent_lite.inspection.treatment import make_treatment
from reagent_lite.normalization import Normalization
from reagent_lite.timeline import Manifest


def examine(
    episodes: Episodes,
    normalization: Normalization,
    distribution: Floats | None,
    *,
    trusted: Collection[str],
    manifest: Manifest,
    seed: int,
    history_steps: int = 0,
) -> Inspection:
    """`distribution` is the behavior policy's probability of each candidate, if that is logged."""
    rng = np.random.default_rng(seed)
    with fitting():
        treatment = make_treatment(episodes, normalization, seed)
        design = make_design(episodes, normalization, treatment, rng)
        logged = logged_behavior(episodes, treatment, design.sample, distribution)
        derived = [each.name for each in episodes.schema.state_features if each.source in trusted]
        leaks = find_leaks(design, episodes, treatment.taken, {*trusted, *derived})

        def analyze_without(left_out: list[Leak]) -> Analysis:
            excluded = np.isin(np.arange(design.groups), [leak.group for leak in left_out])
            return Analysis(design, excluded, treatment, logged, seed)

        # A leak would hide the action's effect on its outcome. But a feature that only looks like
        # one, because the reward is a function of it, may be the very state that actions change.
        analysis = analyze_without(leaks)
        certain = [leak for leak in leaks if not leak.may_be_a_cause]
        if certain != leaks and analysis.verdict != "sequential" and design.steps_left.any():
            second = analyze_without(certain)
            if second.verdict == "sequential":
                analysis = second
        features = _features(analysis, leaks, rng)
        memory = check_markov(analysis, episodes, treatment.taken, _important(features))

    shares, found = analysis.on_outcomes.shares, analysis.on_outcomes.found
    return Inspection(
        verdict=analysis.verdict,
        reasons=[
            *verdict_reasons(analysis, episodes),
            *memory_reasons(memory, analysis.verdict, history_steps),
            *warning_reasons(analysis, episodes, leaks, treatment.usage),
            *(Reason(code="timeline", text=text, warning=True) for text in manifest.warnings),
        ],
        features={
            each.name: features.get(each.name, FeatureFindings()) for each in normalization.state
        },
        effects={
            name: Effect(value=shares[0, i], low=shares[1, i], high=shares[2, i], found=found[i])
            for i, name in enumerate(OUTCOMES)
            if design.outcomes.values[:, i].any()
        },
        fit=_fits(analysis),
        action_kind=episodes.schema.action_kind,
        actions=treatment.usage,
        exploration=min(analysis.behavior.exploration, 1),
        propensities="estimated" if analysis.behavior.estimated else "logged",
        rows=episodes.rows,
        episodes=len(episodes),
        rows_in_logs=manifest.counts.transitions,
        memory=memory,
    )


def _important(features: dict[str, FeatureFindings]) -> list[int]:
    """The groups of the features that the outcomes depend on, the most important first."""
    found = list(features.values())
    groups = [i for i, each in enumerate(found) if each.importance_low > 0.005 and not each.leaks]
    return sorted(groups, key=lambda group: -found[group].importance)


def _features(
    analysis: Analysis, leaks: list[Leak], rng: np.random.Generator
) -> dict[str, FeatureFindings]:
    estimate = permutation_importance(analysis.design, analysis.outcome_model, rng)
    importance, sensitivity = estimate.with_interval().clip(0), analysis.on_state.shares
    for leak in leaks:
        importance[:, leak.group] = leak.share  # the model was not given it
    leaked = {leak.group: leak.outcome for leak in leaks}
    return {
        name: FeatureFindings(
            importance=importance[0, group],
            importance_low=importance[1, group],
            importance_high=importance[2, group],
            action_sensitivity=sensitivity[0, group],
            action_sensitivity_low=sensitivity[1, group],
            action_sensitivity_high=sensitivity[2, group],
            moved=analysis.on_state.found[group],
            leaks=leaked.get(group),
        )
        for group, name in enumerate(analysis.design.features)
    }


def _fits(analysis: Analysis) -> dict[str, Fit]:
    design, model = analysis.design, analysis.outcome_model
    fits = {"reward": _gaussian_fit(model, [REWARD]), "ending": _ending_fit(model)}
    if analysis.dynamics_model is not None:
        columns = list(range(design.edges[len(design.features)]))
        fits["next_state"] = _gaussian_fit(analysis.dynamics_model, columns)
    return {name: fit for name, fit in fits.items() if fit is not None}


def _gaussian_fit(model: ActionModel, columns: list[int]) -> Fit | None:
    """The held-out fit of these targets, with normal errors. None if they do not vary."""
    sample = model.targets.sample
    variance = sample.variance(model.targets.values[:, columns]) + 1e-8
    if variance.max(initial=0) < 1e-3:
        return None
    error = sample.mean(np.square(model.residual[:, columns])) + 1e-8
    gain = np.average(np.log(variance / error) / 2, weights=variance)
    return Fit(explained=1 - error.sum() / variance.sum(), log_likelihood_gain=gain)


def _ending_fit(model: ActionModel) -> Fit | None:
    """The same for the ending, with a Bernoulli likelihood."""
    fit, targets = _gaussian_fit(model, [ENDING]), model.targets
    if fit is None:
        return None
    ended = targets.values[:, ENDING] > 0
    rate = targets.sample.mean(ended)
    predicted = (rate + model.prediction[:, ENDING] * targets.scale[ENDING]).clip(1e-3, 1 - 1e-3)
    gains = np.log(np.where(ended, predicted / rate, (1 - predicted) / (1 - rate)))
    return Fit(explained=fit.explained, log_likelihood_gain=targets.sample.mean(gains))
