"""`reagent-lite demo`: the whole pipeline on the notification problem."""

import http.client
import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from reagent_lite.console import results
from reagent_lite.cpe.report import HTML_FILE, Report
from reagent_lite.cpe.terminal import print_report
from reagent_lite.envs import notification
from reagent_lite.output import PathLike, atomic_file, claim, scratch_folder
from reagent_lite.pipeline.collect import collect
from reagent_lite.pipeline.train import DEMO_LOGS, check_output, train_offline
from reagent_lite.serving.child import running_service
from reagent_lite.serving.policy import Policy

_ROWS = 100_000
_REQUEST = {
    "state_features": {"segment": "casual", "device": "ios", "fatigue": 0, "relevance": 0.9},
}


def demo(output: PathLike = "runs/demo") -> Report:
    """Run the whole pipeline on a simulated notification problem, and print what it finds.

    It logs a uniformly random behavior policy, trains on those logs, sets the off-policy estimate
    beside the true value, and serves one request.

    Args:
        output: A folder that becomes an ordinary run, with the logs in `demo-logs.parquet`.

    Returns:
        The report of the training run.

    Example:
        >>> rl.demo("runs/demo").verdict
    """
    folder = Path(output)
    with claim(folder), scratch_folder() as scratch:
        is_earlier_demo = (folder / DEMO_LOGS).is_file()
        check_output(folder, overwrite=is_earlier_demo, advice="or remove it")
        logs = scratch / DEMO_LOGS
        collect("reagent_lite/Notification-v0", _ROWS, logs)
        report = train_offline(logs, folder, overwrite=True)
        with atomic_file(folder / logs.name) as copy:
            copy.write_bytes(logs.read_bytes())
    assert report is not None and report.headline is not None
    print_report(report)

    results.print(
        "\nReal logs come with no simulator. This problem has one, so the truth is known:"
    )
    rows = [
        ("behavior policy", report.logged, notification.fixed_value(0.5)),
        ("learned policy ", report.headline, notification.bundle_value(folder)),
    ]
    for name, estimate, truth in rows:
        estimated = f"{estimate.value:.2f} ({estimate.low:.2f} to {estimate.high:.2f})"
        results.print(f"  {name}   true value {truth:.2f}   estimate {estimated}")
    results.print(f"  always sending    true value {notification.fixed_value(1.0):.2f}")
    results.print(f"  best possible     true value {notification.optimum():.2f}")

    if sys.platform == "win32":
        results.print("\nThe HTTP service does not run on Windows, so this is from `Policy.act`.")
        answer = Policy(folder).act(_REQUEST["state_features"])
    else:
        with running_service(folder) as url:
            answer = _post(url, "/v1/act", _REQUEST)
    results.print(f"\nPOST /v1/act {json.dumps(_REQUEST)}", soft_wrap=True)
    results.print(json.dumps(answer), soft_wrap=True)
    results.print(
        f"\nThe report is {folder / HTML_FILE}. To serve: reagent-lite serve {folder}",
        soft_wrap=True,
    )
    return report


def _post(url: str, route: str, body: Any) -> Any:
    # Not urllib, which would send a loopback request through the user's proxy.
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"The service answered {response.status}: {response.read()!r}")
        return json.load(response)
