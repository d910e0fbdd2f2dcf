"""Whether training can run on GPUs."""

import logging
import re
import shutil

import torch

from reagent_lite.errors import InputError

CPU = torch.device("cpu")

_log = logging.getLogger(__name__)


def pick_device(choice: str, local_rank: int = 0, local_size: int = 1) -> torch.device:
    """The device of one of this machine's ranks. Either all of them get a GPU, or none does."""
    if choice == "cpu":
        return CPU
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    obstacle = _obstacle(gpus, local_size)
    if obstacle is None:
        return torch.device("cuda", local_rank)
    if choice == "cuda":
        raise InputError(f"{obstacle}, or set training.device=cpu.")
    if local_rank == 0 and (gpus or shutil.which("nvidia-smi")):
        _log.warning("Training on the CPU. %s.", obstacle)
    return CPU


def _obstacle(gpus: int, needed: int) -> str | None:
    """Why the GPUs cannot be used, and then the mend."""
    if gpus < needed:
        mend = f"Use --devices {gpus}"
        if gpus == 0:
            mend = "Install a CUDA build of torch that the driver supports"
        return f"It needs {needed} GPU(s) here, and torch {torch.__version__} finds {gpus}. {mend}"
    if torch.version.hip:  # AMD's architectures have no order to compare by
        return None
    for index in range(needed):
        major, minor = torch.cuda.get_device_capability(index)
        if not any(_runs_on(each, major, minor) for each in torch.cuda.get_arch_list()):
            return (
                f"torch {torch.__version__} has no kernels for GPU {index}, whose compute "
                f"capability is {major}.{minor}. Install a build of torch that supports it"
            )
    return None


def _runs_on(architecture: str, major: int, minor: int) -> bool:
    """Machine code (`sm_80`) runs on later minor versions, and PTX (`compute_80`) on all later."""
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)[af]?", architecture)
    if match is None:
        return False
    built_for = int(match[2]), int(match[3])
    return built_for <= (major, minor) and (match[1] == "compute" or built_for[0] == major)


def free_bytes(index: int) -> int:
    """Of a GPU's memory: what other processes leave, and what torch's cache here holds unused."""
    cached = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    return torch.cuda.mem_get_info(index)[0] + cached
