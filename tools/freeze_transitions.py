"""Store logs with the transitions that a release makes of them, for tests/timeline/test_frozen.py.

    git worktree add ../release COMMIT
    python tools/freeze_transitions.py ../release tests/timeline/frozen.tar.xz

The logs are those of log_forms.py, and every file that the release's own timeline tests load.
The transitions must come from a release, never from the code that they are to check.
"""

import contextlib
import glob
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from log_forms import FORMS

# Spark gives the same rows, and the others are large, random or not ours to publish.
TESTS_LEFT_OUT = "spark or horizon or open_bandit or any_shuffle or across_chunks or limits_refuse"


class Recorder:
    """Stands in for `build_timeline`, and keeps each distinct call that succeeds on files."""

    def __init__(self, build_timeline, cases: Path):
        self.build_timeline = build_timeline
        self.cases = cases
        self.seen: list[object] = []

    def __call__(self, logs, output, *, name=None, **options):
        manifest = self.build_timeline(logs, output, **options)
        paths = list(logs) if isinstance(logs, list | tuple) else [logs]
        if all(isinstance(path, Path) for path in paths):
            feedback = [options["feedback"]] if options.get("feedback") else []
            self.keep(name or running_test(), paths, feedback, options.get("settings"), output)
        return manifest

    def keep(self, name, logs, feedback, settings, output):
        root = Path(output).parent
        while not all(path.is_relative_to(root) for path in logs + feedback):
            root = root.parent
        call = {
            "logs": [str(path.relative_to(root)) for path in logs],
            "feedback": [str(path.relative_to(root)) for path in feedback] or None,
            "settings": settings,
        }
        files = {
            file.relative_to(root): file.read_bytes()
            for path in logs + feedback
            for file in files_of(path)
            if not file.is_relative_to(output)
        }
        if (call, files) in self.seen:
            return
        self.seen.append((call, files))
        case = self.cases / name
        for number in range(2, sys.maxsize):
            if not case.exists():
                break
            case = self.cases / f"{name} {number}"
        for path, content in files.items():
            write(case / "input" / path, content)
        write(case / "call.json", json.dumps(call, indent=1))
        shutil.copytree(output, case / "expected")
        for manifest in case.rglob("_manifest.json"):
            forget_paths(manifest.parent)


def forget_paths(folder: Path) -> None:
    """Warnings and set-aside rows name files by their place on the machine that ran the job."""
    manifest = json.loads((folder / "_manifest.json").read_bytes())
    write(folder / "_manifest.json", json.dumps(manifest | {"warnings": []}))
    if (set_aside := folder / "_set_aside.parquet").exists():
        pq.write_table(pq.read_table(set_aside, columns=["row", "reason"]), set_aside)


def running_test() -> str:
    name = os.environ["PYTEST_CURRENT_TEST"].split("::test_")[1].rsplit(" ", 1)[0]
    return re.sub(r"[^a-zA-Z0-9-]+", " ", name).strip()


def files_of(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file())
    return [path] if path.exists() else [Path(match) for match in glob.glob(str(path))]  # noqa: PTH207


def write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def record_forms(record: Recorder, scratch: Path) -> None:
    for name, form in FORMS.items():
        folder = scratch / name
        for file, content in form.files.items():
            write(folder / (file if file.startswith("late/") else f"logs/{file}"), content)
        feedback = folder / "late" if (folder / "late").exists() else None
        record(
            folder / "logs", folder / "out", feedback=feedback, settings=form.settings, name=name
        )


def main(release: Path, archive: Path) -> None:
    sys.path.insert(0, str(release))
    import reagent_lite.timeline

    if not Path(reagent_lite.timeline.__file__).is_relative_to(release):
        sys.exit(f"{release} is not a checkout of reagent-lite.")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(release):
        cases = Path(scratch, "cases")
        record = Recorder(reagent_lite.timeline.build_timeline, cases)
        reagent_lite.timeline.build_timeline = record
        record_forms(record, Path(scratch, "forms"))
        options = ["-q", "-p", "no:cacheprovider", "-k", f"not ({TESTS_LEFT_OUT})"]
        if pytest.main(["tests/timeline", *options]):
            sys.exit("The release's tests fail, so nothing is stored.")
        with tarfile.open(archive, "w:xz") as tar:
            for case in sorted(cases.iterdir()):
                tar.add(case, case.name)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
