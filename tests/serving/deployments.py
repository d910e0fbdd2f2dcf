"""Deployment files, and a service in the test's own process."""

import asyncio

import yaml

from reagent_lite.serving.metrics import Metrics, new_block
from reagent_lite.serving.schemas import BatchRequest, to_request
from reagent_lite.serving.service import ServeOptions, Service
from tests.serving.services import REQUEST


def deploy(folder, control, candidate=None, experiment="spring", **more):
    """Write the file in one step. An arm is a map, or the name of a bundle in the folder."""
    arms = {"control": {"bundle": control} if isinstance(control, str) else control}
    if candidate is not None:
        arms["candidate"] = candidate
    scratch = folder / "next.yaml"
    scratch.write_text(yaml.safe_dump({"experiment": experiment, "arms": arms, **more}))
    return scratch.replace(folder / "deployment.yaml")


class InProcess:
    """A worker without its socket. It logs to `logs` beside the path that it serves."""

    def __init__(self, path):
        self.logs = path.parent / "logs"
        options = ServeOptions(path, self.logs, False, 128, 999, 0, seed=0, token=None)
        self.service = Service(options, Metrics([new_block(shared=False)], 0))

    def batch(self, requests):
        async def decide():
            return await self.service.decide(BatchRequest([to_request(r) for r in requests]))

        return asyncio.run(decide())

    def act(self, **fields):
        return self.batch([REQUEST | fields])[0]

    def metrics(self):
        return self.service.metrics.render().decode()
