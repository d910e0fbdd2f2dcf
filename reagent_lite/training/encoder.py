"""The user's own encoder: a torch module from the normalized state to features.

A run never stores or imports the encoder's code. It stores a fingerprint, by which it tells
whether a factory that is given later builds the same module.
"""

import copy
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from reagent_lite.errors import InputError

EncoderFactory = Callable[[int], nn.Module]
"""Takes the normalized state's width, and returns a module from [B, width] to [B, features]."""

_FINGERPRINT_ROWS = 16


def build_encoder(factory: EncoderFactory, width: int) -> tuple[nn.Module, int]:
    """A new module, and the width of its output."""
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(
            f"encoder must be a function that builds a torch module, not a {_type_name(factory)}. "
            "For example: encoder=lambda width: torch.nn.Linear(width, 32)"
        )
    with _reporting(f"The encoder's factory failed when called with the width {width}"):
        module, second = factory(width), factory(width)
        if not isinstance(module, nn.Module):
            raise InputError(
                f"The encoder's factory must return a torch.nn.Module, not a {_type_name(module)}."
            )
        # A factory may hand out the same pretrained layers each time. They must not be changed.
        if _identities(module) & _identities(second):
            module = copy.deepcopy(module)
    # This first call also gives lazy modules their weights.
    with torch.no_grad():
        features = _encode(module.cpu().eval(), torch.zeros(2, width))
    return module, features.shape[1]


def check_trainable(factory: EncoderFactory, states: Tensor, batch_size: int) -> nn.Module:
    """Try the encoder on normalized states as training will use it. Returns it in eval mode."""
    module, width = build_encoder(factory, states.shape[1])
    with _reporting("The encoder cannot be copied for the target network"):
        trial = copy.deepcopy(module).train()
    for name, value in module.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor) or (value.requires_grad and value.dtype != torch.float32):
            raise InputError(
                f"The encoder's {name} cannot be stored: its state_dict must hold only tensors, "
                "and float32 where they are trained."
            )
    batch = states[torch.arange(batch_size) % len(states)]
    features = _encode(trial, batch, width)
    if features.requires_grad:
        with _reporting("The encoder cannot be differentiated"):
            features.sum().backward()
    elif any(parameter.requires_grad for parameter in trial.parameters()):
        raise InputError(
            "The encoder's output has no gradient, so its weights would never be trained. Remove "
            "detach() or no_grad(), or freeze the module with requires_grad_(False)."
        )

    with torch.no_grad():
        together, alone = _encode(module, states, width), _encode(module, states[-1:], width)
    if not together.isfinite().all():
        raise InputError(
            "The encoder gives NaN or infinity for logged states. Its inputs are normalized, so "
            "they may be zero or negative."
        )
    if not is_close(alone, together[-1:]):
        raise InputError(
            "In eval mode, the encoder's output for a state is random or depends on the other "
            "states in the batch, so a served policy would not be the evaluated one. Use "
            "nn.Dropout, and batch norm with running statistics."
        )
    if not matches_fingerprint(factory, fingerprint(factory, states)):
        raise InputError(
            "Two encoders from this factory differ even with the same state_dict, so a checkpoint "
            "could not restore one. Keep every random tensor in a parameter, or in a buffer "
            "(register_buffer)."
        )
    return module


@torch.no_grad()
def fingerprint(factory: EncoderFactory, states: Tensor) -> dict[str, Tensor]:
    """An untrained encoder's weights, a few states, and its output for them."""
    module, _ = build_encoder(factory, states.shape[1])
    states = states[torch.linspace(0, len(states) - 1, _FINGERPRINT_ROWS).long()]
    weights = {f"weights.{name}": tensor for name, tensor in module.state_dict().items()}
    return weights | {"states": states, "features": _encode(module, states)}


@torch.no_grad()
def matches_fingerprint(factory: EncoderFactory, stored: dict[str, Tensor]) -> bool:
    """Whether the factory's module takes the stored weights, and computes the same with them."""
    weights = {
        name.removeprefix("weights."): tensor
        for name, tensor in stored.items()
        if name.startswith("weights.")
    }
    module, _ = build_encoder(factory, stored["states"].shape[1])
    try:
        module.load_state_dict(weights)
    except RuntimeError:  # other names or shapes
        return False
    return is_close(_encode(module, stored["states"]), stored["features"])


def factory_name(factory: EncoderFactory) -> str:
    """For messages."""
    return str(getattr(factory, "__name__", _type_name(factory)))


def import_path(factory: EncoderFactory) -> str:
    """The `module:name` by which another process can import the factory."""
    module = getattr(factory, "__module__", None)
    path = f"{module}:{getattr(factory, '__qualname__', '')}"
    with suppress(ValueError, ImportError, AttributeError):
        if module != "__main__" and pkgutil.resolve_name(path) == factory:
            return path
    raise InputError(
        "With several devices, each rank imports the encoder's factory, and "
        f"{factory_name(factory)} cannot be imported. Define it at the top level of a module other "
        "than the running script, or leave out `devices` and start your script with torchrun."
    )


def is_close(first: Tensor, second: Tensor) -> bool:
    """Equal but for float32's rounding, which differs between batch sizes and machines."""
    if first.shape != second.shape:
        return False
    return bool((first - second).abs().max() <= 1e-4 * (1 + second.abs().max()))


@contextmanager
def _reporting(problem: str) -> Iterator[None]:
    """Report whatever the user's code raises as an `InputError`, which keeps it as its cause."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"{problem}: {_type_name(error)}: {first_line}") from error


def _encode(module: nn.Module, states: Tensor, width: int | None = None) -> Tensor:
    """Run the module and check its output, which must have `width` columns if that is given."""
    mode = "training" if module.training else "eval"
    shape = list(states.shape)
    with _reporting(f"In {mode} mode, the encoder failed on a float32 input of shape {shape}"):
        features = module(states.clone())
    if not isinstance(features, Tensor):
        found = f"a {_type_name(features)}"
    elif features.dtype != torch.float32:
        found = f"a tensor of {features.dtype}"
    elif features.ndim != 2 or len(features) != len(states) or features.shape[1] == 0:
        found = f"the shape {list(features.shape)}"
    elif width not in (None, features.shape[1]):
        found = f"{features.shape[1]} features, and {width} for another batch"
    else:
        return features
    raise InputError(
        f"The encoder must return one float32 tensor of shape [batch, features], but for an input "
        f"of shape {shape} it returned {found}."
    )


def _identities(module: nn.Module) -> set[int]:
    return {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}


def _type_name(value: object) -> str:
    return type(value).__name__
