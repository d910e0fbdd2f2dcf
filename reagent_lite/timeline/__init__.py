"""From logs to transitions. job.py runs these steps, in this order:

    ingest/, formats/     files of any kind become one typed table
    checks, problems      the checks that a row can fail, and their messages
    decisions             what follows from one row alone
    feedback              late rewards are joined
    episodes              rows are linked, and each episode gets its ending
    transform             the columns to write, and the counts; with fingerprint
    summary, outliers     the manifest and its warnings
    delays                how long the feedback took to come

From the typed table on, all of it is one SQL text (dialect.py has the few differences), which
local/ runs on DuckDB and spark/ on Spark, behind engine.py. transitions.py and manifest.py open
the result.
"""

from reagent_lite.timeline.ingest.sources import LogSource
from reagent_lite.timeline.job import build_timeline
from reagent_lite.timeline.manifest import Manifest, TableSchema
from reagent_lite.timeline.transitions import Transitions, open_transitions

__all__ = [
    "LogSource",
    "Manifest",
    "TableSchema",
    "Transitions",
    "build_timeline",
    "open_transitions",
]
