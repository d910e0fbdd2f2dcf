"""How a run uses more data and more devices: its batch, and what each device trains."""

import logging
from itertools import pairwise

from reagent_lite.data.episodes import Episodes
from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.layers import Inputs
from reagent_lite.training.recipes import Recipe

_log = logging.getLogger(__name__)

_MAX_BATCH_PER_DEVICE = 4096
_MAX_VALUES_PER_BATCH = 2**24  # of one device: 64 MB in each layer
_MAX_MEMBERS = 8  # serving runs every one of them
# Multiply-adds in a batch's forward pass. Below these an update is mostly fixed costs, which
# dividing the batch does not reduce. docs/benchmarks.md has the cost model.
_SMALL_ON_CPU, _SMALL_ON_GPU = 2**25, 2**31


def default_batch_size(
    settings: Settings, sample: Episodes, inputs: Inputs, rows: int, devices: int
) -> int:
    """256, doubled while enough updates remain. `devices` is how many share each batch."""
    size = settings.training.batch_size
    if "batch_size" in settings.training.model_fields_set:
        return size
    width = inputs.state.width + inputs.action_width
    if inputs.candidate is not None and sample.choices is not None:
        width += (64 + inputs.action_width) * len(sample.choices.candidates) // sample.rows
    most = devices * min(_MAX_BATCH_PER_DEVICE, _MAX_VALUES_PER_BATCH // width)
    base = size
    while 2 * size <= most:
        # The default run has at least two epochs, and at most 40. See `recipes.size_defaults`.
        suits_the_data = 2 * rows >= 10_000 * 2 * size
        suits_the_devices = 2 * size <= base * devices and 40 * rows >= 2000 * 2 * size
        if not (suits_the_data or suits_the_devices):
            break
        size *= 2
    return size


def trains_recipes_apart(
    settings: Settings,
    recipes: list[Recipe],
    inputs: Inputs,
    group: ProcessGroup,
    *,
    streams: bool,
    has_encoder: bool,
) -> bool:
    """Whether each device trains networks of its own on all rows, rather than sharing batches."""
    choice, devices = settings.training.parallel, group.size
    if devices == 1 or choice == "data":
        return False
    if settings.constraints and not inputs.space.finite:
        if choice == "recipes":
            raise InputError(
                "With continuous actions, `constraints` need one actor, and "
                "training.parallel=recipes may train an ensemble. Remove that setting."
            )
        return False
    if choice == "recipes":
        return True
    if streams or has_encoder:  # shards may fit where all rows do not, and an encoder may be large
        return False
    small = _SMALL_ON_GPU if group.device.type == "cuda" else _SMALL_ON_CPU
    is_small = all(_multiply_adds(recipe, inputs) < small for recipe in recipes)
    return is_small or len(recipes) % devices == 0


def _multiply_adds(recipe: Recipe, inputs: Inputs) -> int:
    widths = [inputs.state.width, *recipe.hidden, inputs.action_width * recipe.atoms]
    return recipe.batch_size * sum(a * b for a, b in pairwise(widths))


def with_members(recipes: list[Recipe], devices: int) -> list[Recipe]:
    """The devices take the recipes in rounds. Spare ones in the last train ensemble members."""
    last_round = len(recipes) % devices
    result = recipes[: len(recipes) - last_round]
    for position, recipe in enumerate(recipes[len(result) :]):
        members = min(len(range(position, devices, last_round)), _MAX_MEMBERS)
        result.append(recipe.model_copy(update={"members": members}))
    if (used := sum(recipe.members for recipe in result)) < devices:
        _log.warning("The model is so small that only %d of the %d devices train.", used, devices)
    return result
