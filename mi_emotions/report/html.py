"""Sections to one HTML file that opens offline."""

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
TEMPLATES = Environment(
    loader=PackageLoader("mi_emotions.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def is_our_figure(path: Path) -> bool:
    return path.suffix in (".png", ".svg") and path.is_file() and STAMP.encode() in path.read_bytes()


def _flat(blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        yield from _flat(block.blocks) if isinstance(block, Fold) else [block]


def _image(plot: Plot | Drawn, section: Section) -> str:
    """A section with a folder keeps its figures there, and draws only those that are missing, cut short or
    stamped by other code or for another result."""
    from mi_emotions.report import drawing  # opening a result needs no matplotlib

    if isinstance(plot, Drawn):
        svg = plot.svg.encode()
    elif section.folder is None:
        svg = drawing.render(plot.draw, ["svg"])["svg"]
    else:
        paths = {kind: section.folder / f"{plot.name}.{kind}" for kind in ("png", "svg")}
        endings = {"png": b"IEND\xaeB`\x82", "svg": b"</svg>\n"}
        stamp, found = (
            STAMP + section.stamp,
            {kind: path.read_bytes() if path.exists() else b"" for kind, path in paths.items()},
        )
        if not all(stamp.encode() in content and content.endswith(endings[kind]) for kind, content in found.items()):
            for kind, content in drawing.render(plot.draw, list(paths), stamp).items():
                write_atomically(paths[kind], content)
        svg = paths["svg"].read_bytes()
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def page(title: str, sections: Sequence[Section]) -> str:
    script = ""
    if any(isinstance(block, TokenView) for section in sections for block in _flat(section.blocks)):
        bundle = Path(str(distribution("circuitsvis").locate_file("circuitsvis/dist/cdn/iife.js")))
        script = (
            bundle.read_text(encoding="utf-8")
            .replace("</script", "<\\/script")
            .replace("<!--", "<\\!--")
            .replace("sourceMappingURL", "")
        )
    return TEMPLATES.get_template("page.html").render(
        title=title, sections=sections, script=Markup(script), image=_image, kind=lambda block: type(block).__name__
    )


def in_notebook(document: str, height: int = 700) -> str:
    """A frame keeps the page's script and styles apart from the notebook's."""
    return (
        f'<iframe srcdoc="{escape(document)}" style="width:100%;height:{height}px;border:0;background:#fff"></iframe>'
    )
