"""Offline reinforcement learning from logged decisions.

The names here are the public API; the modules behind them are not. Each is imported on first
use, so that a process which only serves loads neither torch nor Spark.
"""

import logging
import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reagent_lite.console import show_progress as show_progress
    from reagent_lite.cpe.from_arrays import estimate as estimate
    from reagent_lite.cpe.report import Comparison as Comparison
    from reagent_lite.cpe.report import Report as Report
    from reagent_lite.cpe.report import read_report as read_report
    from reagent_lite.errors import InputError as InputError
    from reagent_lite.errors import ModelError as ModelError
    from reagent_lite.monitoring.report import LiveReport as LiveReport
    from reagent_lite.pipeline.collect import collect as collect
    from reagent_lite.pipeline.demo import demo as demo
    from reagent_lite.pipeline.evaluate import compare as compare
    from reagent_lite.pipeline.evaluate import evaluate as evaluate
    from reagent_lite.pipeline.export import export as export
    from reagent_lite.pipeline.inspect import inspect as inspect
    from reagent_lite.pipeline.monitor import monitor as monitor
    from reagent_lite.pipeline.normalize import normalize as normalize
    from reagent_lite.pipeline.online import train_online as train_online
    from reagent_lite.pipeline.rollout import rollout as rollout
    from reagent_lite.pipeline.train import train_offline as train_offline
    from reagent_lite.pipeline.tune import tune as tune
    from reagent_lite.serving.bench import bench as bench
    from reagent_lite.serving.policy import Policy as Policy
    from reagent_lite.serving.server import serve as serve
    from reagent_lite.settings import Settings as Settings
    from reagent_lite.settings import load_settings as load_settings
    from reagent_lite.timeline import build_timeline as build_timeline

_MODULES = {
    "Comparison": "cpe.report",
    "InputError": "errors",
    "LiveReport": "monitoring.report",
    "ModelError": "errors",
    "Policy": "serving.policy",
    "Report": "cpe.report",
    "Settings": "settings",
    "bench": "serving.bench",
    "build_timeline": "timeline",
    "collect": "pipeline.collect",
    "compare": "pipeline.evaluate",
    "demo": "pipeline.demo",
    "estimate": "cpe.from_arrays",
    "evaluate": "pipeline.evaluate",
    "export": "pipeline.export",
    "inspect": "pipeline.inspect",
    "load_settings": "settings",
    "monitor": "pipeline.monitor",
    "normalize": "pipeline.normalize",
    "read_report": "cpe.report",
    "rollout": "pipeline.rollout",
    "serve": "serving.server",
    "show_progress": "console",
    "train_offline": "pipeline.train",
    "train_online": "pipeline.online",
    "tune": "pipeline.tune",
}
__all__ = list(_MODULES)

# ONNX Runtime's official builds send telemetry unless this is set before it starts. It is set here
# because this file runs before any module of the package can import it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Without a handler, Python would print the warnings of a program that has not set up logging.
logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
