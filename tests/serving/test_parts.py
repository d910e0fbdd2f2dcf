"""What a running service cannot be made to do on demand."""

import asyncio
import os
import shutil

import numpy as np
import pytest

from reagent_lite.data.schema import Feature, Schema
from reagent_lite.errors import InputError, ModelError
from reagent_lite.serving.log_file import LogFile
from reagent_lite.serving.log_types import MAX_EXTRA_NAMES, FeatureTypes
from reagent_lite.serving.metrics import Block, Metrics, new_block, totals
from reagent_lite.serving.schemas import ActRequest, RequestError
from reagent_lite.serving.service import ServeOptions, Service
from tests.serving.bundles import discrete_bundle
from tests.serving.services import rows


def log_file(folder, **options):
    return LogFile(
        folder, "decisions", **{"fsync": False, "max_bytes": 99, "max_seconds": 999} | options
    )


def service_of(bundle, log_dir):
    options = ServeOptions(bundle, log_dir, False, 1, 999, 0, seed=None, token=None)
    return Service(options, Metrics([new_block(shared=False)], 0))


def test_a_file_is_closed_at_its_age_and_replaced_if_removed(tmp_path):
    aging = log_file(tmp_path / "aging", max_seconds=0)
    for _ in range(2):
        aging.append(b"1\n")
        aging.maintain()
    assert len(list((tmp_path / "aging").iterdir())) == 2

    removed = log_file(tmp_path / "removed")
    removed.append(b"1\n")
    shutil.rmtree(tmp_path / "removed")
    removed.maintain()
    removed.append(b"2\n")
    removed.close()
    assert rows(tmp_path / "removed") == [2]


def test_fsync_covers_the_name_and_every_write_and_its_failure_is_a_failure(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino))
    log = log_file(tmp_path, fsync=True)
    log.append(b"1\n")
    log.append(b"2\n")
    (file,) = tmp_path.iterdir()
    assert synced == [tmp_path.stat().st_ino, file.stat().st_ino, file.stat().st_ino]
    monkeypatch.setattr(os, "fsync", lambda _: os.fstat(-1))
    with pytest.raises(OSError, match="Bad file descriptor"):
        log.append(b"3\n")
    log.close()
    assert rows(tmp_path) == [1, 2]


def test_a_torn_line_that_cannot_be_removed_stays_the_last(tmp_path, monkeypatch):
    log, write = log_file(tmp_path), os.write
    log.append(b"1\n")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Bad file descriptor"):
        patch.setattr(os, "write", lambda file, data: write(file, data[:1]) + write(-1, b""))
        patch.setattr(os, "ftruncate", lambda *_: os.fstat(-1))
        log.append(b"[2]\n")
    log.append(b"3\n")
    log.close()
    assert {file.read_bytes() for file in tmp_path.iterdir()} == {b"1\n[", b"3\n"}


def test_an_idle_log_notices_a_full_disk(tmp_path, monkeypatch):
    log = log_file(tmp_path)
    with monkeypatch.context() as patch:
        full = os.statvfs_result((4096, 4096, 1000, 0, 0, 0, 0, 0, 0, 255))
        patch.setattr(os, "statvfs", lambda _: full)
        log.maintain()
    assert log.problem == "No space left on device"
    log.maintain()
    assert log.problem is None
    assert not list(tmp_path.iterdir())


def test_workers_agree_on_the_type_of_a_new_feature(tmp_path):
    first, second = FeatureTypes(tmp_path), FeatureTypes(tmp_path)
    assert first.admit("state_features", {"zip": "N1", "": 1, "a\0": 1}) == {"zip": "N1"}
    assert second.admit("state_features", {"zip": 10115, "ZIP": "x", "n": 1}) == {"n": 1}
    assert first.admit("state_features", {"n": "one", "zip": "N2"}) == {"zip": "N2"}
    numeric = Schema(state_features=[Feature(name="zip", low=0, high=1)], action_kind="discrete")
    with pytest.raises(InputError, match="'zip' as text"):
        FeatureTypes(tmp_path).admit_model(numeric)
    flood = {f"id{number}": 1 for number in range(2 * MAX_EXTRA_NAMES)}
    assert len(second.admit("state_features", flood)) == MAX_EXTRA_NAMES - 2


def test_an_unknown_feature_is_logged_as_training_would_read_it(tmp_path):
    types = FeatureTypes(tmp_path)
    first = {"since": "1970-01-02", "score": "NULL", "note": "1970-01-02 or so"}
    assert types.admit("state_features", first) == {"since": 86400, "note": "1970-01-02 or so"}
    assert types.admit("state_features", {"score": 2}) == {"score": 2}
    later = {"since": "N/A", "score": "2.5", "note": "1970-01-02"}
    assert types.admit("state_features", later) == later | {"since": None, "score": 2.5}
    assert types.admit("state_features", {"since": "1,234", "score": "inf"}) == {}


def test_a_feature_that_training_saw_no_value_of_may_turn_out_to_be_text(tmp_path):
    bundle = discrete_bundle(tmp_path / "bundle", state=[Feature(name="coupon")], bias=[0, 0, 1])
    service = service_of(bundle, tmp_path)

    async def send(*values):
        for value in values:
            await service.decide(ActRequest({"coupon": value}))

    asyncio.run(send("SPRING", 5))
    service.log.close()
    assert [row["state_features"] for row in rows(tmp_path)] == [{"coupon": "SPRING"}, {}]


def test_a_newer_log_folder_is_refused(tmp_path):
    (tmp_path / ".types").write_text('{"format_version": 99, "types": []}')
    with pytest.raises(InputError, match="format version 99"):
        FeatureTypes(tmp_path).admit_model(Schema(state_features=[], action_kind="discrete"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_micro_batch_shares_an_inference_and_its_requests_fail_separately(tmp_path):
    bundle = discrete_bundle(tmp_path / "bundle", weights=np.full((3, 3), 1e35))
    service = service_of(bundle, tmp_path)

    async def together(*ages):
        waits = [service.decide(ActRequest({"age": age})) for age in ages]
        return [type(result) for result in await asyncio.gather(*waits, return_exceptions=True)]

    assert asyncio.run(together(1, "x", 2, 3)) == [list, RequestError, list, list]
    assert b"reagent_lite_inference_seconds_count 1.0" in service.metrics.render()
    assert asyncio.run(together(4, 1e6, 5)) == [list, ModelError, list]
    service.log.close()
    assert [row["state_features"]["age"] for row in rows(tmp_path)] == [1, 2, 3, 4, 5]


def test_one_worker_that_cannot_log_makes_all_unready():
    memory = [new_block(shared=False) for _ in range(2)]
    failing, other = Metrics(memory, 0), Metrics(memory, 1)
    failing.set_gauge("log_problem", ("Disk quota exceeded",))
    assert other.log_problem() == "Disk quota exceeded"
    Metrics(memory, 0)  # its replacement starts afresh
    assert other.log_problem() is None


def test_metric_series_beyond_the_limit_do_not_disturb_the_others():
    block = Block(new_block(shared=False))
    for number in range(3000):
        block.values[block.slot(("long", f'{number}"\n' + "x" * 1000))] += 1
    counts = totals([block])["long"]
    assert 2000 < len(counts) < 3000
    assert set(counts.values()) == {1}
