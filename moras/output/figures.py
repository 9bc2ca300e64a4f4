"""Figures, drawn without a display and saved as vector files."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from moras.storage.files import write_bytes

STYLE: Any = {
    "text.parse_math": False,  # a dollar in a name is a dollar
    "svg.hashsalt": "moras",  # with no date either, equal results give equal files
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": "small",
}
UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def save(folder: Path, name: str, draw: Callable[[Figure], None]) -> bytes:
    """Returns the SVG."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        # A class's name may be in a script that the font lacks; the report's tables still show it.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((6.4, 4))
        draw(figure)
        for suffix, metadata in UNDATED.items():
            content = io.BytesIO()
            figure.savefig(content, format=suffix, metadata=metadata)
            figure.set_layout_engine("none")  # it is laid out now
            write_bytes(folder / "figures" / f"{name}.{suffix}", content.getvalue())
    return content.getvalue()
