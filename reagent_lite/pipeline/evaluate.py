"""The `evaluate` command, and the evaluation that ends a training run."""

import difflib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Bools, Ints
from reagent_lite.bundle.manifest import SEEN_FILE
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.console import note, warn
from reagent_lite.cpe import policies
from reagent_lite.cpe.assess import Context, assess
from reagent_lite.cpe.report import Reason, Report, is_report, write_report
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import ARRAY_COLUMNS, Dataset
from reagent_lite.data.seen import find_seen
from reagent_lite.errors import InputError
from reagent_lite.normalization import fit_normalization
from reagent_lite.output import PathLike, atomic_folder, check_replaceable
from reagent_lite.settings import Settings, SettingsLike, load_settings
from reagent_lite.timeline import LogSource, open_transitions

_MOST_FIT_ROWS = 400_000  # more unscored rows would slow the value models and hardly better them


def evaluate(
    data: LogSource,
    output: PathLike,
    *,
    policy: PathLike | None = None,
    target_column: str | None = None,
    baseline: PathLike | None = None,
    settings: SettingsLike = None,
) -> Report:
    """Estimate a policy's value from logs, and write `report.json` and `report.html`.

    The policy is a bundle, or a log column of its probabilities. The baseline is a bundle or
    "logged". Episodes that either bundle was trained or chosen on are left out.
    """
    settings = load_settings(settings)
    if (policy is None) == (target_column is None):
        raise InputError("Name one policy to evaluate: --policy BUNDLE or --target-column NAME.")
    check_replaceable(Path(output), is_report)
    target = Bundle(policy) if policy is not None else str(target_column)
    context, rivals = Context(), []
    if baseline is not None:
        context.baseline_name = "logged"
        if baseline != "logged":
            rivals = [Bundle(baseline)]
            context.baseline_name = rivals[0].manifest.model_version
    with open_transitions(data, settings) as transitions:
        dataset = Dataset(transitions)
        seen = np.zeros(len(dataset), dtype=bool)
        for role, bundle in zip(("policy", "baseline"), [target, *rivals], strict=False):
            if isinstance(bundle, Bundle):
                seen |= _seen_by(bundle, role, dataset, context)
        if seen.all():
            raise InputError(
                f"All {len(dataset):,} episodes of these logs were used to train or choose the "
                "policy or its baseline, so they would flatter it. Evaluate on newer logs."
            )
        if seen.any():
            context.left_out["seen_in_training"] = count = int(seen.sum())
            text = f"Episodes that a bundle was trained or chosen on were left out: {count:,}."
            context.reasons.append(Reason(code="seen_episodes", text=text))
        # Nor do the models see them: they would share the noise that the policy has learnt.
        report = _assess(dataset, ~seen, np.zeros_like(seen), [target, *rivals], settings, context)
    with atomic_folder(output, is_report) as folder:
        write_report(folder, report)
    return report


def evaluate_bundle(
    dataset: Dataset,
    chosen: Bools,
    bundle: Bundle,
    settings: Settings,
    *,
    fit_on: Bools | None = None,
) -> Report:
    """The report on the `chosen` episodes. The value models may also use those of `fit_on`."""
    spare = np.zeros_like(chosen) if fit_on is None else fit_on & ~chosen
    return _assess(dataset, chosen, spare, [bundle], settings, Context())


def check_guardrails(settings: Settings, metrics: Sequence[str]) -> None:
    for name in settings.gate.guardrails:
        if name not in metrics:
            raise InputError(
                f"gate.guardrails names {name!r}, which is not among the logs' metrics. "
                f"{_suggest(name, metrics, 'Remove it, or set columns.metrics.')}"
            )


def _suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    near = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {near[0]!r}?" if near else otherwise


def _seen_by(bundle: Bundle, role: str, dataset: Dataset, context: Context) -> Bools:
    manifest = bundle.manifest
    if SEEN_FILE in manifest.checksums:
        seen, namesakes = find_seen(dataset, bundle.read(SEEN_FILE))
        if namesakes:
            context.warnings.append(
                f"{namesakes:,} episodes share an mdp_id with one that the {role} was trained on, "
                "but not its states and actions. They were taken to be new."
            )
        return seen
    if manifest.trained_on is not None:
        text = (
            f"The {role}'s bundle does not list the episodes that it was trained on, so none could "
            "be left out, and any that are here flatter it. Export it again from its run."
        )
        context.reasons.append(Reason(code="seen_unknown", text=text, blocks=True))
    return np.zeros(len(dataset), dtype=bool)


def _assess(
    dataset: Dataset,
    chosen: Bools,
    spare: Bools,
    sources: Sequence[Bundle | str],
    settings: Settings,
    context: Context,
) -> Report:
    """`sources` are the policy (a bundle or a column's name) and the baseline's bundle, if any."""
    target = sources[0]
    if isinstance(target, Bundle):
        context.model_version = target.manifest.model_version
        unset = {"gamma", "time_unit"} - settings.model_fields_set
        settings = settings.model_copy(update=target.manifest.model_dump(include=unset))
    _check(dataset, sources, settings, context)
    scored, spare = _within_memory(dataset, chosen, spare, settings, context)
    read = scored | spare
    extras = ["model_version", "action_probabilities", *(s for s in sources if isinstance(s, str))]
    table = dataset.read(read, [*ARRAY_COLUMNS, *extras])
    # The run's overrides may name features that these logs lack, and these transforms serve
    # only the value models.
    plain = settings.model_copy(update={"normalization": Settings().normalization})
    normalization = fit_normalization(dataset, read, plain)
    actions = _all_actions(table, normalization.inputs.actions, sources)
    episodes = to_episodes(table, normalization.inputs.model_copy(update={"actions": actions}))

    scored = scored[read]
    if late := int((scored & ~episodes.from_start).sum()):
        context.left_out["began_before_the_logs"] = late
    scored &= episodes.from_start
    if not scored.any():
        raise InputError(
            "Every episode to be evaluated began before the logs do, so none shows a return from "
            "its start. Give logs that reach further back."
        )
    rows = np.flatnonzero(scored[episodes.episode_of_row])
    context.model_versions = _model_versions(table, rows)
    if "action_probabilities" in table.column_names and episodes.choices is not None:
        context.logger = policies.probabilities_from_column(
            table, "action_probabilities", episodes, needed=rows[:0]
        )
    candidates = [
        policies.of_bundle(source, table, episodes)
        if isinstance(source, Bundle)
        else policies.probabilities_from_column(
            table, source, episodes, needed=np.arange(episodes.rows)
        )
        for source in sources
    ]
    del table
    for text in context.warnings:
        warn(text)
    context.warnings += dataset.manifest.warnings
    note(f"Evaluating on {int(scored.sum()):,} episodes ({len(rows):,} rows)")
    return assess(episodes, scored, candidates, normalization, settings, context)


def _check(
    dataset: Dataset, sources: Sequence[Bundle | str], settings: Settings, context: Context
) -> None:
    logs = dataset.manifest.table
    check_guardrails(settings, logs.metrics)
    for source in sources:
        if isinstance(source, Bundle):
            if lacking := policies.missing_features(source, logs):
                text = (
                    f"The logs lack {len(lacking)} of the features of the model "
                    f"{source.manifest.model_version}, "
                    f"such as {lacking[0]!r}, so it was evaluated with those missing. If they will "
                    "be there when it is served, log them and evaluate again."
                )
                context.reasons.append(Reason(code="missing_features", text=text))
        elif logs.action_kind == "continuous":
            raise InputError(
                "--target-column gives probabilities of possible_actions, and these logs have "
                "continuous actions. Evaluate a bundle with --policy."
            )
        elif source not in dataset.columns:
            mend = _suggest(source, dataset.columns, "Add it, with the policy's probabilities.")
            raise InputError(f"The logs have no column {source!r} for --target-column. {mend}")


def _within_memory(
    dataset: Dataset, chosen: Bools, spare: Bools, settings: Settings, context: Context
) -> tuple[Bools, Bools]:
    budget = dataset.rows_that_fit(settings.memory_gb)
    scored = dataset.sample(chosen, budget)
    if dropped := int((chosen & ~scored).sum()):
        context.left_out["beyond_memory"] = dropped
        text = (
            f"To keep within memory_gb={settings.memory_gb:g}, a random sample of whole units was "
            f"evaluated: {int(scored.sum()):,} of {int(chosen.sum()):,} episodes. Raise it for "
            "narrower intervals."
        )
        context.reasons.append(Reason(code="sampled", text=text))
    room = min(budget - dataset.rows(scored), _MOST_FIT_ROWS)
    return scored, dataset.sample(spare, room) if room > 0 else np.zeros_like(spare)


def _all_actions(table: pa.Table, logged: list[str], sources: Sequence[Bundle | str]) -> list[str]:
    """A row that lists no possible actions offers the logged ones, and those of the policies."""
    actions = set(logged)
    unlisted = not policies.lists_its_actions(table).all()
    for source in sources if logged and unlisted else ():
        if isinstance(source, Bundle):
            actions |= set(source.manifest.inputs.actions)
            continue
        named = policies.named_actions(table, source)
        if named and named.isdisjoint(logged):
            raise InputError(
                f"The column {source!r} names actions such as {min(named)!r}, and none of the "
                f"logged ones, such as {logged[0]!r}. Write them as the action column does."
            )
        actions |= named
    return sorted(actions)


def _model_versions(table: pa.Table, rows: Ints) -> dict[str, int]:
    if "model_version" not in table.column_names or table["model_version"].null_count == len(table):
        return {}
    versions = pc.cast(table["model_version"].take(rows), pa.string()).fill_null("(none)")
    counts = pc.value_counts(versions).to_pylist()
    return {each["values"]: each["counts"] for each in sorted(counts, key=lambda c: -c["counts"])}
