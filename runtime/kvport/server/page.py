"""Serves the chat page's files, and renders the Markdown of its answers."""

import re
from importlib.resources import files
from pathlib import PurePath

from markdown_it import MarkdownIt
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.responses import Response

from kvport.server.parsing import RequestObject

MAX_MARKDOWN_CHARACTERS = 1 << 16

_FILES = files("kvport.server") / "ui"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; img-src data:; "
    "style-src 'self' 'unsafe-inline'; base-uri 'none'; form-action 'none'",
    "Cache-Control": "no-cache",  # After an upgrade, the scripts must not be of two versions.
    "X-Content-Type-Options": "nosniff",
}


class MarkdownBody(RequestObject):
    """The body of a request to /ui/markdown."""

    text: str = Field(max_length=MAX_MARKDOWN_CHARACTERS)


async def page() -> Response:
    """Answer with the chat page."""
    return await page_file("index.html")


async def page_file(name: str) -> Response:
    """Answer with one of the page's files."""
    file = next((file for file in _FILES.iterdir() if file.name == name), None)
    if file is None:
        raise HTTPException(404)
    return Response(file.read_bytes(), media_type=_MEDIA_TYPES.get(PurePath(name).suffix), headers=_HEADERS)


def render_markdown(text: str) -> str:
    """Render Markdown as HTML. Any HTML in the text is escaped, and a link that would run a script is no link."""
    # An image would be loaded from another host, so it shows as a link. References would let a short text swell.
    renderer = MarkdownIt("js-default", {"html": False, "breaks": True, "maxNesting": 20}).disable(
        ["image", "reference"]
    )
    lines = re.split(r"\r\n?|\n", text)
    columns = max((line.count("|") for line in lines if not line.strip("|-:> \t")), default=0)
    if columns * len(lines) > len(text):  # So would a table, whose short rows are filled with empty cells.
        renderer.disable("table")
    html: str = renderer.render(text)
    return html
