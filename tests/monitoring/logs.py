"""Log folders as the service writes them, with times that a test chooses."""

import json
from datetime import UTC, datetime, timedelta

from reagent_lite.bundle.manifest import find_bundle, read_manifest
from reagent_lite.serving.deployment import assign_arm, bundle_path, read_deployment

START = datetime(2025, 1, 1, tzinfo=UTC)


class Log:
    def __init__(self, file):
        self.file, self.folder = file, file.parent / "served"
        self.decisions, self.feedback, self.seconds = [], [], 0
        self.follow()

    def follow(self):
        self.deployment = read_deployment(self.file)
        self.versions = {
            name: read_manifest(find_bundle(bundle_path(self.file, arm.bundle))).model_version
            for name, arm in vars(self.deployment.arms).items()
            if arm
        }

    def decide(self, unit, features=None, **more):
        """One request, a minute after the last. Gives whether the candidate got it."""
        self.seconds += 60
        experiment, share = self.deployment.experiment, self.deployment.candidate_share
        arm, name = assign_arm(experiment, unit, share), f"d{len(self.decisions)}"
        row = {"format_version": 1, "decision_id": name, "mdp_id": name, "unit_id": str(unit)}
        row |= {"sequence_number": self.seconds, "timestamp": _time(self.seconds), "terminal": True}
        row |= {"state_features": features or {"age": 30}, "action": "wait"}
        row |= {"action_probability": 0.5, "model_version": self.versions[arm], "fallback": None}
        row |= {"experiment": experiment, "arm": arm, "arm_version": self.versions[arm]}
        self.decisions.append(row | {"candidate_share": share} | more)
        return arm == "candidate"

    def pay(self, reward, after=1, **more):
        """Feedback on the last decision."""
        row = {"format_version": 1, "decision_id": self.decisions[-1]["decision_id"]}
        self.feedback.append(
            row | {"timestamp": _time(self.seconds + after), "reward": reward} | more
        )

    def write(self):
        """Without the feedback that is still to come."""
        self.folder.mkdir(exist_ok=True)
        come = [row for row in self.feedback if row["timestamp"] <= _time(self.seconds + 1)]
        for kind, rows in (("decisions", self.decisions), ("feedback", come)):
            if rows:
                lines = "".join(json.dumps(row) + "\n" for row in rows)
                (self.folder / f"{kind}-0.jsonl").write_text(lines)
        return self.folder


def _time(seconds):
    return f"{START + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%S.%f}Z"
