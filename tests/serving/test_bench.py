import json

import pytest

from reagent_lite.errors import InputError
from reagent_lite.serving.bench import bench
from reagent_lite.serving.child import running_service
from reagent_lite.serving.load import generate_load
from tests.serving.bundles import continuous_bundle, parametric_bundle
from tests.serving.services import REQUEST


@pytest.mark.slow
def test_bench_measures_in_process_and_over_http(tmp_path, cli):
    result = cli("bench", parametric_bundle(tmp_path), "--seconds=0.1", "--rate=200", "--json")
    assert result.returncode == 0, result.stderr
    measurements = {one["name"]: one for one in json.loads(result.stdout)["measurements"]}
    assert {"in process", "HTTP, open loop at 200/s", "HTTP, batch of 256"} < measurements.keys()
    for one in measurements.values():
        assert one["failures"] == 0
        assert 0 < one["p50_ms"] <= one["p95_ms"] <= one["p99_ms"]
    with pytest.raises(InputError, match="--batch-size"):
        bench(tmp_path, batch_size=0)


def test_the_open_loop_shows_the_queue_and_counts_failures(tmp_path):
    bodies = [json.dumps(REQUEST).encode(), b"{}"]
    with running_service(continuous_bundle(tmp_path)) as url:
        latencies, failures, elapsed = generate_load(
            f"{url}/v1/act", bodies, connections=1, seconds=0.005, rate=100_000
        )
    assert 200 < len(latencies) < 300
    assert len(latencies) - failures in (0, 1)
    # All were due at once, so the last waited for nearly the whole run.
    assert max(latencies) > elapsed / 2
