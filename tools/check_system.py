"""Says at once, and not after a long download, if the pinned versions cannot be installed here."""

import platform
import sys


def obstacle(version: tuple, system: str, machine: str) -> str:
    if not (3, 11) <= version[:2] <= (3, 14):
        return "reagent-lite needs Python 3.11 to 3.14. Name one, as in: make PYTHON=python3.12"
    if (system, machine) == ("Darwin", "x86_64"):
        return (
            "torch has no current build for Intel Macs. On Apple silicon, use an arm64 Python. "
            "Otherwise use Linux, for example in Docker."
        )
    return ""


if __name__ == "__main__":
    sys.exit(obstacle(sys.version_info, platform.system(), platform.machine()) or None)
