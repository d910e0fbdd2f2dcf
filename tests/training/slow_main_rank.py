"""Run by torchrun. Rank 0 prepares for longer than a collective of tensors may take."""

import sys
import time
from datetime import timedelta
from pathlib import Path

import reagent_lite as rl
from reagent_lite.pipeline import train
from reagent_lite.training import distributed

if __name__ == "__main__":
    transitions, run = map(Path, sys.argv[1:])
    create_run, process_group = train.create_run, distributed.process_group

    def slowly(*arguments):
        time.sleep(6)
        return create_run(*arguments)

    def impatient(*arguments):
        """Joins with the usual time limit, since the ranks may start far apart."""
        with process_group(*arguments) as group:
            distributed.dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
            yield group

    train.create_run, distributed.process_group = slowly, distributed.contextmanager(impatient)
    settings = {"training": {"steps": 20, "device": "cpu"}, "cpe.trees": 4}
    if rl.train_offline(transitions, run, settings=settings) is None:
        (run / "report.json").stat()
        (run.parent / "rank 1 saw the report").touch()
