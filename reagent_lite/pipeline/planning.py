"""From transitions and settings to a run that is ready to train, new or resumed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reagent_lite.arrays import Floats
from reagent_lite.bundle.manifest import TrainedOn
from reagent_lite.console import note, warn
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.schema import Schema
from reagent_lite.data.seen import find_seen, merge_seen, record_seen
from reagent_lite.data.split import Splits
from reagent_lite.errors import InputError
from reagent_lite.normalization import Normalization, fit_normalization
from reagent_lite.output import atomic_folder
from reagent_lite.settings import Settings, SettingsLike, layered, to_yaml
from reagent_lite.settings.load import dotted
from reagent_lite.training.devices import Team
from reagent_lite.training.feed import buffer_rows, without_outliers
from reagent_lite.training.inputs import Inputs
from reagent_lite.training.plan import Plan, exploration_of
from reagent_lite.training.recipes import Recipe, continued, offline_recipes
from reagent_lite.training.run import Run, is_run
from reagent_lite.training.scale import fit_scale

_SAMPLE_ROWS = 100_000
_PROBE_STATES = 256


@dataclass(frozen=True)
class Data:
    """Transitions, and the part that each episode plays."""

    dataset: Dataset
    parts: Splits


def create_run(
    folder: Path, data: Data, settings: Settings, team: Team, earlier: Run | None = None
) -> Run:
    """Decide the plan and lay the run out. Nothing is written unless the plan can be trained."""
    dataset, manifest = data.dataset, data.dataset.manifest
    exploration_of(settings.policy, manifest.table.action_kind)
    train = without_outliers(dataset, data.parts.train, settings)
    if left_out := int(data.parts.train.sum() - train.sum()):
        note(f"{left_out:,} episodes of outlying length are left out of training.")
    if team.size > min(train.sum(), settings.training.batch_size):
        raise InputError(
            f"{team.size} devices need as many training episodes ({train.sum()}) and rows in "
            f"training.batch_size ({settings.training.batch_size}). Use fewer devices."
        )
    if earlier:
        normalization = earlier.plan.normalization
        check_fits(
            normalization.inputs, manifest.table.action_kind, manifest.table.actions, earlier
        )
        known = {feature.name for feature in normalization.inputs.state_features}
        if differing := sorted(known ^ manifest.table.state_features.keys()):
            warn(
                f"--init keeps the earlier run's features, and {len(differing)} differ from these "
                f"logs', such as {differing[0]!r}. New ones are ignored, and absent ones missing."
            )
    else:
        normalization = with_action_ranges(fit_normalization(dataset, train, settings), settings)
    sample_rows = min(_SAMPLE_ROWS, dataset.rows_that_fit(settings.memory_gb))
    sample = to_episodes(dataset.read(dataset.sample(train, sample_rows)), normalization.inputs)
    if not sample.complete.any():
        raise InputError(
            "No training row can be learned from: each episode is cut off after one action. Log "
            "next_state_features, or set one_step=true if each decision stands alone."
        )
    rows = dataset.rows(train)
    buffer = buffer_rows(dataset, sample, Inputs(normalization), rows // team.size, settings, team)
    recipes = offline_recipes(settings, sample, rows)
    discount = sample.discounts(settings.gamma, settings.time_unit)
    _check_time_unit(sample, discount, settings, manifest.time_kind)
    scale = fit_scale(sample, discount, (manifest.reward_min, manifest.reward_max))
    seen = record_seen(dataset, ~data.parts.test)
    if earlier:
        kind = manifest.table.action_kind
        from_data = recipes[0].model_dump(include={"steps", "weight_decay"})
        recipes = [continued(earlier_recipe(earlier), settings, kind, **from_data)]
        scale = earlier.plan.scale.widened(scale)
        if before := earlier.seen():
            _check_unseen(data, before, earlier)
            seen = merge_seen(seen, before)
    if buffer is not None:
        recipes = _for_streaming(recipes, settings)
        note(f"The training rows exceed memory_gb, so they stream, {buffer:,} at a time.")
    plan = Plan(
        stated=settings.model_dump(mode="json", exclude_unset=True),
        normalization=normalization,
        scale=scale,
        recipes=recipes,
        trained_on=TrainedOn(
            fingerprint=manifest.fingerprint,
            split=settings.split.model_dump(),
            episodes=data.parts.counts(),
        ),
        ranks=team.size,
        buffer_rows=buffer,
    )
    return lay_out_run(folder, plan, sample, seen, earlier, layered(manifest.settings, settings))


def lay_out_run(
    folder: Path,
    plan: Plan,
    sample: Episodes,
    seen: bytes | None,
    earlier: Run | None,
    resolved: Settings,
) -> Run:
    probe = np.unique(np.linspace(0, len(sample.states) - 1, _PROBE_STATES).astype(np.int64))
    choices = None if sample.choices is None else sample.choices.take(probe)
    start = earlier.load_weights(earlier.checkpoint()) if earlier else None
    with atomic_folder(folder, is_run) as scratch:
        Run.lay_out(scratch, plan, (sample.states[probe], choices), seen, start)
        (scratch / "config.yaml").write_text(to_yaml(resolved), encoding="utf-8")
    return Run(folder)


def earlier_recipe(earlier: Run) -> Recipe:
    return earlier.plan.recipe(earlier.checkpoint().recipe)


def check_fits(schema: Schema, kind: str, actions: list[str], earlier: Run) -> None:
    unknown = sorted(set(actions) - set(schema.actions))
    if kind != schema.action_kind or unknown:
        what = f"the action {unknown[0]!r}" if kind == schema.action_kind else f"{kind} actions"
        raise InputError(f"The run {earlier.folder} never knew {what}. Train without --init.")


def with_action_ranges(normalization: Normalization, settings: Settings) -> Normalization:
    schema, ranges = normalization.inputs, settings.training.action_ranges
    known = [f.name for f in schema.action_features] if schema.action_kind == "continuous" else []
    for name in ranges.keys() - known:
        raise InputError(
            f"training.action_ranges names {name!r}, which is no feature of a continuous action. "
            f"These logs have: {', '.join(known) or 'none'}."
        )
    features = [
        f.model_copy(update=dict(zip(("low", "high"), ranges.get(f.name, ()), strict=False)))
        for f in schema.action_features
    ]
    inputs = schema.model_copy(update={"action_features": features})
    return normalization.model_copy(update={"inputs": inputs})


def resumed_settings(stored: dict[str, Any], given: SettingsLike, folder: Path) -> Settings:
    """The stored settings. Those given again must be the same."""
    settings = layered(stored, None)
    before = dict(dotted(settings.model_dump()))
    for key, value in dotted(layered(stored, given).model_dump()):
        if before.get(key) != value:
            raise InputError(
                f"{folder} was started with {key}={before.get(key)!r}, not {value!r}. Resume with "
                "the same settings, or start a new run, from these weights if you like (--init)."
            )
    return settings


def check_resumable(plan: Plan, fingerprint: str, ranks: int, folder: Path) -> None:
    if plan.trained_on is None or plan.trained_on.fingerprint != fingerprint:
        raise InputError(
            f"{folder} was started on other data. Resume with the same logs, or start a new run, "
            "from these weights if you like (--init)."
        )
    if plan.ranks != ranks:
        raise InputError(f"{folder} was started on {plan.ranks} device(s). Resume on as many.")


def _check_unseen(data: Data, seen: bytes, earlier: Run) -> None:
    if leaked := int((find_seen(data.dataset, seen)[0] & data.parts.test).sum()):
        split = earlier.plan.settings.split
        raise InputError(
            f"{earlier.folder} was trained or chosen on {leaked:,} of the episodes that would be "
            "the test, which would flatter the report. Give only newer logs, or keep its split "
            f"(split.by={split.by}, split.test={split.test}) and its units."
        )


def _check_time_unit(sample: Episodes, discount: Floats, settings: Settings, kind: str) -> None:
    going_on = sample.next_state >= 0
    if (
        settings.time_unit
        and going_on.any()
        and np.median(discount[going_on]) < 1e-6 < settings.gamma
    ):
        unit = "seconds" if kind == "seconds" else "units of sequence_number"
        raise InputError(
            f"With time_unit={settings.time_unit:g}, the usual gap between decisions, "
            f"{np.nanmedian(sample.time_diff):g} {unit}, discounts the future to nothing. Give "
            f"time_unit in {unit}."
        )


def _for_streaming(recipes: list[Recipe], settings: Settings) -> list[Recipe]:
    """Priorities would be forgotten with each buffer, before most rows had been drawn once."""
    if settings.training.prioritized:
        raise InputError(
            "training.prioritized needs all training rows in memory, and these exceed memory_gb. "
            "Raise memory_gb, or remove the setting."
        )
    if any(recipe.prioritized for recipe in recipes):
        warn("Prioritized replay is off, since the training rows stream.")
    return [recipe.model_copy(update={"prioritized": False}) for recipe in recipes]
