"""The baseline of `serving.py`: the FastAPI route that one would write first. It logs nothing."""

import random
import sys

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from reagent_lite.bundle.manifest import GRAPH_FILE, find_bundle, read_manifest


class Request(BaseModel):
    state_features: dict[str, float | str]


def make_app(bundle: str) -> FastAPI:
    folder = find_bundle(bundle)
    inputs = read_manifest(folder).inputs
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(folder / GRAPH_FILE), options)
    codes = {
        f.name: {c: i for i, c in enumerate(f.categories or ())} for f in inputs.state_features
    }
    app = FastAPI()

    @app.post("/v1/act")
    def act(request: Request) -> dict[str, str | list[float]]:
        row = []
        for feature in inputs.state_features:
            value = request.state_features.get(feature.name, np.nan)
            if isinstance(value, str):
                value = codes[feature.name].get(value, len(codes[feature.name]))
            row.append(value)
        q_values = session.run(None, {"state": np.array([row], np.float64)})[0][0]
        best = inputs.actions[q_values.argmax()]
        action = random.choice(inputs.actions) if random.random() < 0.05 else best
        return {"action": action, "q_values": q_values.tolist()}

    return app


if __name__ == "__main__":
    uvicorn.run(make_app(sys.argv[1]), port=int(sys.argv[2]), access_log=False, log_level="warning")
