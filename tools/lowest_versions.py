"""Prints constraints that pin each dependency to the lowest version that pyproject.toml allows.

python tools/lowest_versions.py > lowest.txt
"""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


def lowest_pins() -> list[str]:
    project = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]
    pins = []
    for requirement in [*project["dependencies"], *project["optional-dependencies"]["ray"]]:
        [(name, version)] = re.findall(r"^([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement)
        pins.append(f"{name}=={version}")
    return pins


if __name__ == "__main__":
    print("\n".join(lowest_pins()))
