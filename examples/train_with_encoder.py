"""Train with your own torch encoder. It is exported to ONNX, so serving needs none of this code."""

import pandas as pd
from torch import Tensor, nn

import reagent_lite as rl


class GatedEncoder(nn.Module):
    """Takes the normalized state, [batch, width], and gives features, [batch, 32]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.value = nn.Linear(width, 32)
        self.gate = nn.Linear(width, 32)

    def forward(self, state: Tensor) -> Tensor:
        features: Tensor = self.value(state) * self.gate(state).sigmoid()
        return features


logs = rl.collect("reagent_lite/Notification-v0", 10_000)
report = rl.train_offline(
    logs, "runs/encoder", encoder=GatedEncoder, settings={"training.steps": 500}, overwrite=True
)
print(report)

states = pd.DataFrame({"segment": "casual", "fatigue": [0, 2], "relevance": [0.95, 0.02]})
probabilities = rl.Policy("runs/encoder").probabilities(states)
print(probabilities)
