"""The `evaluate` and `compare` commands, and the evaluation that ends a training run."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import MethodType
from typing import cast

import numpy as np

from reagent_lite.arrays import Bools
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.console import stage
from reagent_lite.cpe.assess import Assessment, BaselinePolicy, TargetPolicy, assess, rank
from reagent_lite.cpe.loading import load
from reagent_lite.cpe.policies import (
    BundleSource,
    ColumnSource,
    FunctionSource,
    PolicyFunction,
    Source,
)
from reagent_lite.cpe.policies.source import suggest
from reagent_lite.cpe.report import Comparison, Report, is_replaceable_report
from reagent_lite.data.dataset import Dataset
from reagent_lite.errors import InputError
from reagent_lite.output import PathLike, check_replaceable, claim, is_scratch
from reagent_lite.serving.policy import Policy
from reagent_lite.settings import Settings, SettingsLike, load_settings
from reagent_lite.timeline import LogSource, open_transitions

PolicyLike = PathLike | Policy | PolicyFunction
"""The path of a bundle or run, a loaded `Policy`, or a function of a DataFrame of states."""


def evaluate(
    data: LogSource,
    output: PathLike | None = None,
    *,
    policy: PolicyLike | None = None,
    target_column: str | None = None,
    baseline: PolicyLike | None = None,
    settings: SettingsLike = None,
) -> Report:
    """Estimate a policy's value from logs, and say whether to ship it.

    Episodes that a bundle was trained or chosen on are left out. Those that a function was fitted
    on cannot be recognized, so give it logs that it has not seen.

    Args:
        data: Logs (paths, or a pandas or Arrow table), or a folder of transitions.
        output: A folder for `report.json` and `report.html`. Without one nothing is written.
        policy: The path of a bundle or run, a `Policy`, or a function. A function gets a DataFrame
            of raw state features, one row a decision. It returns a DataFrame of probabilities with
            one column an action, or a sequence of action names. If it has a parameter named
            `possible_actions`, it also gets the action mask as a DataFrame of booleans; or with
            an item table, a Series of each row's ids.
        target_column: In place of `policy`, a log column with its probabilities or its actions.
        baseline: What the lift is measured against: a policy as above, or "logged" (the default).
        settings: A dict, the path of a YAML file, or `Settings`.

    Returns:
        The report, with its `verdict`, `lift` and `estimates`.

    Example:
        >>> def rule(states):
        ...     return np.where(states["fatigue"] < 2, "send", "drop")
        >>> report = rl.evaluate("logs.parquet", policy=rule)
        >>> print(report.verdict, report.lift)
    """
    if (policy is None) == (target_column is None):
        raise InputError("Name one policy to evaluate: --policy BUNDLE or --target-column NAME.")
    settings = load_settings(settings)
    with claim_report(output):
        source = ColumnSource(str(target_column)) if policy is None else _source(policy, "policy")
        (assessment,) = _assess_logs(data, {source.name: source}, baseline, settings)
        if output is not None:
            assessment.report.save(output)
    return assessment.report


def compare(
    data: LogSource,
    candidates: Mapping[str, PolicyLike] | None = None,
    output: PathLike | None = None,
    *,
    target_columns: Sequence[str] = (),
    baseline: PolicyLike | None = None,
    settings: SettingsLike = None,
) -> Comparison:
    """Evaluate several policies on the same episodes, and rank them in one report.

    The intervals and verdicts are corrected for the number of candidates, so trying more of them
    does not raise the chance of shipping one that is no better. Episodes that any of the bundles
    was trained or chosen on are left out for all.

    Args:
        data: Logs (paths, or a pandas or Arrow table), or a folder of transitions.
        candidates: By name, policies as `evaluate` takes them: paths, `Policy` objects, functions.
        output: A folder for `report.json` and `report.html`. Without one nothing is written.
        target_columns: Further candidates: log columns with their probabilities or their actions.
        baseline: What each lift is measured against: a policy, or "logged" (the default).
        settings: A dict, the path of a YAML file, or `Settings`.

    Returns:
        The report of the `best` candidate, with every candidate's own report in `candidates`.

    Example:
        >>> comparison = rl.compare("logs.parquet", {"rule": rule, "model": "runs/a"})
        >>> for name, report in comparison.candidates.items():
        ...     print(name, report.verdict, report.lift)
    """
    if not isinstance(candidates, Mapping | None):
        raise InputError(
            'Give the candidates by name, as in {"rule": rule, "model": "runs/a"}, not as a '
            f"{type(candidates).__name__}."
        )
    settings = load_settings(settings)
    columns = [target_columns] if isinstance(target_columns, str) else target_columns
    with claim_report(output):
        named = [
            (str(name), _source(policy, f"candidate {name!r}", str(name)))
            for name, policy in (candidates or {}).items()
        ]
        named += [(column, ColumnSource(column)) for column in columns]
        check_candidate_names([name for name, _ in named])
        comparison = rank(_assess_logs(data, dict(named), baseline, settings))
        if output is not None:
            comparison.save(output)
    return comparison


def evaluate_bundle(
    dataset: Dataset,
    chosen: Bools,
    bundle: Bundle,
    settings: Settings,
    *,
    fit_on: Bools | None = None,
) -> Report:
    """The report on the `chosen` episodes. The value models may also use those of `fit_on`."""
    source = BundleSource(bundle)
    settings = _with_discount_of([source], settings)
    check_guardrails(settings, dataset.manifest.table.metrics)
    check_segments(settings, dataset.manifest.table.state_features)
    extra = np.zeros_like(chosen) if fit_on is None else fit_on & ~chosen
    with stage("Evaluation"):
        logs, policies = load(dataset, [source], settings, split=(chosen, extra))
        return next(assess(logs, _with_bundles(policies, [source]), None, settings)).report


def check_guardrails(settings: Settings, metrics: Sequence[str]) -> None:
    limits = {
        "gate.guardrails": settings.gate.guardrails,
        "gate.ceilings": settings.gate.ceilings,
        "constraints": settings.constraints,
    }
    for key, names in limits.items():
        for name in names:
            if name not in metrics:
                raise InputError(
                    f"{key} names {name!r}, which is not among the logs' metrics. "
                    f"{suggest(name, metrics, 'Remove it, or set columns.metrics.')}"
                )


def check_segments(settings: Settings, features: Collection[str]) -> None:
    for name in settings.cpe.segments or ():
        if name not in features:
            raise InputError(
                f"cpe.segments names {name!r}, which is not among the logs' state features. "
                f"{suggest(name, features, 'Remove it, or add it to columns.state_features.')}"
            )


def check_candidate_names(names: Sequence[str]) -> None:
    if not names:
        raise InputError(
            "Name at least one candidate to compare: --policy NAME=BUNDLE or --target-column NAME."
        )
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Two candidates are named {name!r}. Give each a name of its own.")


@contextmanager
def claim_report(output: PathLike | None) -> Iterator[None]:
    """Refuse an unusable output before the work, and keep other commands off it meanwhile."""
    if output is None:
        yield
        return
    if not isinstance(output, str | os.PathLike):
        raise InputError(
            f"output must be a folder's path, not a {type(output).__name__}. If that is a policy, "
            "pass it by keyword, as policy= or baseline=."
        )
    with claim(output):
        check_replaceable(Path(output), is_replaceable_report)
        yield


def _source(policy: PolicyLike, role: str, name: str | None = None) -> Source:
    if isinstance(policy, str | os.PathLike):
        return BundleSource(Bundle(policy))
    if isinstance(policy, Policy):
        return BundleSource(policy.bundle)
    if isinstance(policy, MethodType) and policy.__func__ is Policy.probabilities:
        # That method is the bundle too, and the bundle lists its training episodes.
        return _source(cast(Policy, policy.__self__), role)
    if callable(policy):
        return FunctionSource(policy, name)
    advice = (
        " For a fitted model, pass its method: model.predict." if hasattr(policy, "predict") else ""
    )
    raise InputError(
        f"The {role} must be a bundle's path, a Policy or a function, not a "
        f"{type(policy).__name__}.{advice}"
    )


def _assess_logs(
    data: LogSource, sources: dict[str, Source], baseline: PolicyLike | None, settings: Settings
) -> list[Assessment]:
    candidates = list(sources.values())
    is_logged = isinstance(baseline, str) and baseline == "logged"
    baselines = [] if baseline is None or is_logged else [_source(baseline, "baseline")]
    bundles = [each.bundle for each in candidates + baselines if isinstance(each, BundleSource)]
    items = next((bundle.items for bundle in bundles if bundle.items), None)
    with open_transitions(data, settings, items) as transitions:
        with stage("Reading and normalization"):
            dataset = Dataset(transitions)
            settings = _with_discount_of(candidates, settings)
            settings = _with_constraints_of(candidates, settings, dataset.manifest.table.metrics)
            check_guardrails(settings, dataset.manifest.table.metrics)
            check_segments(settings, dataset.manifest.table.state_features)
            logs, policies = load(dataset, candidates + baselines, settings)

        policies = _with_bundles(policies, candidates + baselines)
        against: BaselinePolicy = "logged" if is_logged else None
        if baselines:
            against = policies.pop()
        named = [replace(policy, name=name) for name, policy in zip(sources, policies, strict=True)]
        assessments = []
        with stage("Evaluation", len(named)) as advance:
            for assessment in assess(logs, named, against, settings):
                assessments.append(assessment)
                advance()
    return assessments


def _with_bundles(policies: list[TargetPolicy], sources: Sequence[Source]) -> list[TargetPolicy]:
    """Each policy with the folder that it can be served from, unless that is a temporary one."""
    return [
        replace(policy, bundle=source.bundle.folder)
        if isinstance(source, BundleSource) and not is_scratch(source.bundle.folder)
        else policy
        for policy, source in zip(policies, sources, strict=True)
    ]


def _with_constraints_of(
    sources: Sequence[Source], settings: Settings, metrics: Sequence[str]
) -> Settings:
    """Unless `constraints` is set, all candidates must keep the limits of any bundle among them."""
    if "constraints" in settings.model_fields_set:
        return settings
    limits: dict[str, float] = {}
    for bundle in (each.bundle for each in sources if isinstance(each, BundleSource)):
        for name, limit in bundle.manifest.constraints.items():
            trained = f"{bundle.folder} was trained to keep {name!r} within {limit:g} a decision"
            if name not in metrics:
                raise InputError(
                    f"{trained}, and these logs have no such metric. Add it to columns.metrics, or "
                    "set constraints={} to evaluate without the limit."
                )
            if limits.setdefault(name, limit) != limit:
                raise InputError(
                    f"{trained}, and another candidate within {limits[name]:g}. Set `constraints` "
                    "to the limits that all must keep, or to {} for none."
                )
    return settings.model_copy(update={"constraints": limits})


def _with_discount_of(sources: Sequence[Source], settings: Settings) -> Settings:
    """`gamma` and `time_unit` are those that the bundles were trained with, unless they are set."""
    manifests = [each.bundle.manifest for each in sources if isinstance(each, BundleSource)]
    unset = {"gamma", "time_unit"} - settings.model_fields_set
    if settings.cpe.gamma is not None:
        unset.discard("gamma")
    for key in sorted(unset):
        values = {getattr(manifest, key) for manifest in manifests}
        if len(values) > 1:
            raise InputError(
                f"The candidates were trained with different values of {key} "
                f"({', '.join(sorted(map(str, values)))}), and their returns can be compared "
                f"under only one. Set {key}."
            )
        if values:
            settings = settings.model_copy(update={key: values.pop()})
    return settings
