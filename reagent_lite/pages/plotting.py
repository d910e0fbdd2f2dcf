"""Plots in the pages' style, as inline images. No global state of matplotlib is touched."""

import base64
import io
import warnings

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

INK, MUTED, ACCENT = "#1f2937", "#8892a0", "#1d5fd1"
COLORS = (ACCENT, "#d9730d", "#0f8a6a", "#a23fb5", MUTED)

_WIDTH = 4.6  # inches: legible both in half of a wide page and across a phone


def new_plot(height: float) -> Axes:
    axes = Figure(figsize=(_WIDTH, height), layout="constrained").add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED)
    axes.tick_params(color=MUTED, labelcolor=INK)
    return axes


def inline(axes: Axes) -> str:
    """The plot as the `src` of an image. An image runs no script, whatever its labels say."""
    figure, file = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    # The browser draws the text, with fonts for scripts that matplotlib's own lack.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "page"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()
