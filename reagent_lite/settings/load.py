"""Settings from a YAML file and `dotted.key=value` overrides, with errors that name the key."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from reagent_lite.errors import InputError
from reagent_lite.output import PathLike
from reagent_lite.settings.tree import Settings
from reagent_lite.text import detect_encoding

SettingsLike = Settings | Mapping[str, Any] | PathLike | None
"""What every function takes as `settings`: the tree, a (nested or dotted) mapping, or a file."""


class _Loader(yaml.SafeLoader):
    """YAML in which a repeated key is an error, and 007, 1:30, `no` and dates stay as written."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


# Pydantic still reads "no" as false and "1e-3" as a number where the setting is of that type.
_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def load_settings(source: SettingsLike = None, overrides: Iterable[str] = ()) -> Settings:
    """Read and validate settings.

    Args:
        source: A YAML file, a mapping with nested or dotted keys, or `Settings`. None gives the
            defaults.
        overrides: Texts of the form `dotted.key=value`, with a YAML value, as `--set` takes them.
            They are applied after `source`.

    Returns:
        The settings, which every function takes as `settings`.

    Example:
        >>> rl.load_settings("settings.yaml", ["training.steps=5000"]).training.steps
        5000
    """
    tree = _read(source)
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {override}: write it as dotted.key=value.")
        _assign(tree, key.strip(), _parse(value, f"--set {override}"))
    return _validate(tree)


def layered(base: SettingsLike, over: SettingsLike) -> Settings:
    """`base`, with the keys that `over` states in place of its own."""
    tree = _read(base)
    for key, value in _read(over).items():
        _assign(tree, key, value)
    return _validate(tree)


def read_yaml(path: PathLike, what: str) -> Any:
    """The content of a YAML file that a person wrote. `what` names its kind in messages."""
    try:
        content = Path(path).read_bytes()
        return _parse(content.decode(detect_encoding(content)), str(path))
    except UnicodeError as error:
        raise InputError(f"Cannot read the {what} {path} as text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error


def to_yaml(settings: Settings) -> str:
    return yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def dotted(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of a nested mapping, each with its dotted key."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _read(source: SettingsLike) -> dict[str, Any]:
    if isinstance(source, Settings):
        return source.model_dump(exclude_unset=True)
    stated: object = source
    if source is not None and not isinstance(source, Mapping):
        stated = read_yaml(source, "settings")
    if stated is not None and not isinstance(stated, Mapping):
        raise InputError(f"{source} must hold settings as `key: value` lines.")
    tree: dict[str, Any] = {}
    for key, value in (stated or {}).items():
        _assign(tree, str(key), value)
    return tree


def _parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line} is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from error


def _section(model: type[BaseModel], name: str) -> type[BaseModel] | None:
    kind = model.model_fields[name].annotation if name in model.model_fields else None
    return kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None


def _assign(tree: dict[str, Any], key: str, value: Any, model: type[BaseModel] = Settings) -> None:
    """Merge one value in. Below a section the rest of the key is a name, which may hold dots."""
    head, _, rest = key.partition(".")
    section = _section(model, head)
    if rest:
        value = {rest: value}
    elif section and value is None:
        value = {}
    if not isinstance(value, Mapping):
        tree[head] = value
        return
    if not isinstance(tree.get(head), dict):
        tree[head] = {}
    for name, inner in value.items():
        if section:
            _assign(tree[head], str(name), inner, section)
        else:
            tree[head][name] = inner


def _validate(tree: dict[str, Any]) -> Settings:
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        raise InputError(_explain(error.errors()[0])) from None


def _explain(error: ErrorDetails) -> str:
    key = ".".join(str(part) for part in error["loc"])
    if error["type"] == "extra_forbidden":
        if isinstance(error["input"], Mapping) and error["input"]:
            key = next(dotted(error["input"], f"{key}."))[0]
        return f"There is no setting {key!r}. Did you mean {_nearest(key)!r}?"
    cause = error["msg"].removeprefix("Value error, ")
    if error["type"].startswith(("date_", "datetime_")):
        cause = "write it year first and with dashes, as in 2024-01-31"
    where = f"The setting {key}" if key else "The settings"
    value = "" if isinstance(error["input"], Mapping) else f" cannot be {error['input']!r}"
    return f"{where}{value}: {cause[0].lower()}{cause[1:]}."


def _nearest(key: str) -> str:
    def similarity(known: str) -> float:
        whole = difflib.SequenceMatcher(None, key, known).ratio()
        leaf = difflib.SequenceMatcher(None, key.split(".")[-1], known.split(".")[-1]).ratio()
        return whole + leaf

    keys = [known for known, _ in dotted(Settings().model_dump())]
    # A name without its section is taken for the first setting that has it.
    same_name = [known for known in keys if known.rpartition(".")[2] == key]
    return same_name[0] if same_name else max(keys, key=similarity)
