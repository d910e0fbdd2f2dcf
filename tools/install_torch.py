"""Installs the CPU build of torch on a Linux machine with no NVIDIA GPU, where it can be had.

python tools/install_torch.py constraints.txt

The default build for Linux brings about 3 GB of CUDA libraries. If this script installs nothing,
the `pip install` that follows takes that build. It needs only the standard library and pip.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-deps"]


def succeeds(*command: str, errors: int | None = subprocess.DEVNULL) -> bool:
    return subprocess.run(command, stderr=errors, check=False).returncode == 0


def from_pips_own_sources(version: str) -> bool:
    """A company's mirror or a folder of wheels may have it."""
    return succeeds(*PIP_INSTALL, f"torch=={version}+cpu")


def from_pytorchs_index(version: str) -> bool:
    """uv knows that index, and takes nothing but torch from it."""
    with tempfile.TemporaryDirectory() as folder:
        if not succeeds(*PIP_INSTALL, "--quiet", "--target", folder, "uv"):
            return False
        options = ["--python", sys.executable, "--no-deps", "--no-cache", "--torch-backend", "cpu"]
        uv = str(Path(folder, "bin", "uv"))
        return succeeds(uv, "pip", "install", *options, f"torch=={version}", errors=None)


def is_installed(version: str) -> bool:
    return any(each.version.startswith(version) for each in metadata.distributions(name="torch"))


def main(constraints: str) -> None:
    [version] = re.findall(r"^torch==(\S+)", Path(constraints).read_text(), re.MULTILINE)
    if sys.platform != "linux" or is_installed(version):  # elsewhere the default build is small
        return
    if shutil.which("nvidia-smi"):
        print("This machine has an NVIDIA driver, so torch comes with CUDA: about 3 GB.")
        return
    print(f"This machine has no NVIDIA driver. Looking for torch {version} for CPUs.", flush=True)
    if not (from_pips_own_sources(version) or from_pytorchs_index(version)):
        print("That build cannot be had here, so torch comes with CUDA: about 3 GB. It works too.")


if __name__ == "__main__":
    main(*sys.argv[1:])
