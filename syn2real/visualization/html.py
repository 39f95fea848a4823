"""Rendering of self-contained HTML reports from Jinja templates."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from syn2real.files import write_atomically


def render_page(path: Path, template_name: str, /, **context: Any) -> None:
    """Render a template with autoescaping, and write it atomically.

    Args:
        path: Output HTML file.
        template_name: File name of a template in this package.
        **context: Template variables. Using an undefined one raises an error.
    """
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    with write_atomically(path) as temporary_path:
        html = environment.get_template(template_name).render(**context)
        temporary_path.write_text(html, encoding="utf-8", errors="replace")


def to_data_uri(image: Path | Figure | bytes) -> str:
    """Encode an image as a base64 data URI, for the `src` of an `img` element.

    Args:
        image: The path of a PNG file, a figure to render as PNG, or JPEG bytes.
    """
    if isinstance(image, bytes):
        return f"data:image/jpeg;base64,{base64.b64encode(image).decode()}"
    if isinstance(image, Figure):
        image.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    png = buffer.getvalue() if isinstance(image, Figure) else image.read_bytes()
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
