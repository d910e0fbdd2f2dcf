"""Real services in child processes, with the means to signal them and read what they wrote."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from reagent_lite.serving.child import wait_until_ready

PATIENCE = 120
REQUEST = {"state_features": {"age": 30, "member": True, "plan": "pro"}}


@dataclass
class Running:
    process: subprocess.Popen
    url: str
    http: httpx.Client
    stderr: Path

    def act(self, **fields):
        answer = self.http.post("/v1/act", json=REQUEST | fields)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def feedback(self, decision, **fields):
        body = {"decision_id": decision["decision_id"], **fields}
        answer = self.http.post("/v1/feedback", json=body)
        assert answer.status_code == 200, answer.text

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"reagent_lite_{name}" and labels.items() <= sample.labels.items()
        )


def client(url, **options):
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False, **options)


@contextmanager
def started(bundle, *options, env=None):
    command = [sys.executable, "-m", "reagent_lite", "serve", bundle, "--port=0"]
    command += ["--drain-seconds=0", *options]
    with (
        tempfile.NamedTemporaryFile("ab") as said,
        subprocess.Popen(
            list(map(str, command)), stderr=said, env=os.environ | (env or {})
        ) as child,
    ):
        try:
            url = wait_until_ready(child, Path(said.name))
            with client(url) as http:
                yield Running(child, url, http, Path(said.name))
        finally:
            child.terminate()


@contextmanager
def traffic(url, callers=4, keep_alive=True):
    """Yields a growing list of answers and transport errors. An error ends its caller."""
    outcomes, done = [], threading.Event()

    def call():
        with client(url, headers={} if keep_alive else {"connection": "close"}) as http:
            try:
                while not done.wait(0.001):
                    outcomes.append(http.post("/v1/act", json=REQUEST))
            except httpx.TransportError as error:
                outcomes.append(error)

    threads = [threading.Thread(target=call) for _ in range(callers)]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        done.set()
        for thread in threads:
            thread.join()


def answered(outcomes):
    return [one.json() for one in outcomes if getattr(one, "status_code", None) == 200]


def eventually(condition):
    """Counts its tries and not the clock, which also runs while a machine is suspended."""
    for _ in range(PATIENCE * 20):
        if result := condition():
            return result
        time.sleep(0.05)
    raise AssertionError("the condition never held")


def rows(folder, kind="decisions"):
    files = sorted(folder.glob(f"{kind}-*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def point(link, target):
    """Repoint a link in one step, as `ln -sfn` does."""
    scratch = link.with_name("next")
    scratch.symlink_to(target)
    scratch.replace(link)
