"""Render sections as one HTML file that opens offline."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.metadata import distribution
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from mi_emotions.files import write_atomically
from mi_emotions.report.blocks import Block, Drawn, Fold, Plot, Section, TokenView

STAMP = "mi-emotions figure "
"""The beginning of the stamp in the metadata of each figure's file."""
LAST_BYTES = {"png": b"IEND\xaeB`\x82", "svg": b"</svg>\n"}
"""The formats in which a figure is kept, each with the bytes that end a whole file."""
TEMPLATES = Environment(
    loader=PackageLoader("mi_emotions.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def is_our_figure(path: Path) -> bool:
    """Whether a file is a figure that this package drew."""
    return path.suffix in (".png", ".svg") and path.is_file() and STAMP.encode() in path.read_bytes()


def _unfolded(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield the blocks, with each fold replaced by what it holds."""
    for block in blocks:
        if isinstance(block, Fold):
            yield from _unfolded(block.blocks)
        else:
            yield block


def _image(plot: Plot | Drawn, section: Section) -> str:
    """Return a plot's SVG as a data URL.

    A section with a folder keeps its figures there, and draws only those that are missing, cut short or stamped by
    other code or for another result.
    """
    from mi_emotions.report import drawing  # opening a result needs no matplotlib

    if isinstance(plot, Drawn):
        svg = plot.svg.encode()
    elif section.folder is None:
        svg = drawing.render(plot.draw, ["svg"])["svg"]
    else:
        stamp = STAMP + section.stamp
        paths = {file_format: section.folder / f"{plot.name}.{file_format}" for file_format in LAST_BYTES}
        are_current = [_is_current(path, file_format, stamp) for file_format, path in paths.items()]
        if not all(are_current):
            for file_format, content in drawing.render(plot.draw, list(paths), stamp).items():
                write_atomically(paths[file_format], content)
        svg = paths["svg"].read_bytes()
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def _is_current(path: Path, file_format: str, stamp: str) -> bool:
    """Whether a figure's file exists, has this stamp and is whole."""
    if not path.exists():
        return False
    content = path.read_bytes()
    return stamp.encode() in content and content.endswith(LAST_BYTES[file_format])


def page(title: str, sections: Sequence[Section]) -> str:
    """Return the HTML of a page that holds its own figures, and circuitsvis's script if it colours any tokens."""
    all_blocks = (block for section in sections for block in _unfolded(section.blocks))
    colours_tokens = any(isinstance(block, TokenView) for block in all_blocks)
    script = _circuitsvis_script() if colours_tokens else ""
    return TEMPLATES.get_template("page.html").render(
        title=title, sections=sections, script=Markup(script), image=_image, kind=lambda block: type(block).__name__
    )


def _circuitsvis_script() -> str:
    """Return circuitsvis's JavaScript, made safe to lie within a `<script>` element and to fetch no source map."""
    bundle = Path(str(distribution("circuitsvis").locate_file("circuitsvis/dist/cdn/iife.js")))
    script = bundle.read_text(encoding="utf-8")
    script = script.replace("</script", "<\\/script")
    script = script.replace("<!--", "<\\!--")
    return script.replace("sourceMappingURL", "")


def in_notebook(document: str, height: int = 700) -> str:
    """Return a page within a frame, which keeps its script and styles apart from the notebook's."""
    return (
        f'<iframe srcdoc="{escape(document)}" style="width:100%;height:{height}px;border:0;background:#fff"></iframe>'
    )
