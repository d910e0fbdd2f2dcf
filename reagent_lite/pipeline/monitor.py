"""`reagent-lite monitor`: the verdict of a live test, drift, and the next step of the ramp."""

from pathlib import Path

from reagent_lite.errors import InputError
from reagent_lite.monitoring import ramp
from reagent_lite.monitoring.experiment import open_experiment
from reagent_lite.monitoring.prediction import find_prediction
from reagent_lite.monitoring.reading import read_log
from reagent_lite.monitoring.report import LiveReport
from reagent_lite.monitoring.summary import summarize
from reagent_lite.output import PathLike
from reagent_lite.pipeline.evaluate import claim_report
from reagent_lite.settings import SettingsLike, load_settings


def monitor(
    log_dir: PathLike,
    output: PathLike | None = None,
    *,
    deployment: PathLike,
    apply: bool = False,
    predicted: PathLike | None = None,
    settings: SettingsLike = None,
) -> LiveReport:
    """Compare a deployment's candidate with its control on live traffic, and look for drift.

    The intervals are confidence sequences, so this may be run as often as you like.

    Args:
        log_dir: The folder to which the service logs.
        output: A folder for `report.json` and `report.html`. Without one no report is written.
        deployment: The deployment file that is served. A bundle gets only the check for drift.
        apply: Rewrite that file: the ramp's next share on `ship`, and 0 on `reject`.
        predicted: The report of the candidate's off-policy evaluation, to set beside the live
            lift. By default it is the one in the candidate's run, or beside the file.
        settings: A dict, the path of a YAML file, or `Settings`. Those of `gate` and of the
            timeline apply.

    Returns:
        The report, with its `verdict`, `lift`, `arms` and `drift`.

    Example:
        >>> report = rl.monitor("served", deployment="deployment.yaml", apply=True)
        >>> print(report.verdict, report.lift, report.applied)
    """
    settings = load_settings(settings)
    with claim_report(output):
        if output is not None and Path(deployment).resolve().is_relative_to(Path(output).resolve()):
            raise InputError(
                f"The report would replace {output}, which holds {deployment}. Choose another "
                "output folder."
            )
        experiment = open_experiment(deployment)
        trained = experiment.candidate.manifest if experiment.candidate else None
        if trained and "constraints" not in settings.model_fields_set:
            settings = settings.model_copy(update={"constraints": trained.constraints})
        if apply:
            ramp.check_applicable(experiment)
        prediction = find_prediction(experiment, predicted)
        with read_log(log_dir, experiment, settings) as log:
            report = summarize(log, experiment, prediction, settings)
        if apply:
            ramp.apply(experiment, report)
        report.changes = ramp.read_changes(experiment)
        if output is not None:
            report.save(output)
    return report
