"""Self-contained HTML pages. A template extends `page.html`; `plotting` makes its images."""

import html
import math
import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape


def render(template: str, **values: object) -> str:
    """Every value is escaped, so text from the logs stays text."""
    return _environment().get_template(template).render(values)


def embed(page: str, height: int = 720) -> str:
    """A page as a notebook's output. A sandboxed frame keeps its styles out of the notebook."""
    style = f"width: 100%; height: {height}px; border: 0"
    return f'<iframe sandbox title="Report" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


UNBOUNDED = 1e100
"""Stands for infinity, which JSON lacks, at the end of an interval."""


def format_together(*numbers: float) -> list[str]:
    """Numbers to the same decimal place, with enough digits to tell them apart."""
    if any(abs(number) >= UNBOUNDED for number in numbers):
        ends = {-UNBOUNDED: "-inf", UNBOUNDED: "inf"}
        return [ends.get(number, f"{number:.3g}") for number in numbers]
    size = max(map(abs, numbers))
    if size == 0:
        return ["0"] * len(numbers)
    if not 1e-5 <= size < 1e9:
        return [f"{number:.3g}" for number in numbers]
    spread = max(numbers) - min(numbers)
    spread = max(spread, 1e-5 * size) if spread > 1e-12 * size else size / 100  # else only rounding
    places = max(1 - math.floor(math.log10(spread)), 2 - math.floor(math.log10(size)), 0)
    return [f"{number:z,.{places}f}" for number in numbers]


def _with_commands(text: str) -> Markup:
    """A message, with the commands and flags that it quotes for the terminal set as code."""
    escaped = str(escape(text))  # given a Markup, `re.sub` would escape the tags that it adds
    return Markup(re.sub(r"`((?:reagent-lite|--)[^`]*)`", r"<code>\1</code>", escaped))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["format_together"] = format_together
    environment.filters |= {
        "number": lambda value: format_together(value)[0],
        "count_of": "{:,.0f}".format,
        "message": _with_commands,
        "percent": "{:.1%}".format,
        "level": lambda share: f"{100 * share:.4g}%",
    }
    return environment
