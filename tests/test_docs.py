"""The manual's links lead somewhere, and the source files and names that it mentions exist."""

import os
import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from kvport.settings import Settings

ROOT = Path(__file__).parents[1]
SOURCE_FOLDERS = (
    "benchmarks",
    "cli",
    "common",
    "docs",
    "examples",
    "exporter",
    "models",
    "platforms",
    "runtime",
    "tests",
)
MADE_BY_TOOLS = {"__pycache__", "node_modules", "work", "model"}
ARCHITECTURE = "docs/architecture.md"
OF_OTHER_PROJECTS = {"models/templates"}  # llama.cpp's


def tree():
    """Yield the path of each file, and of each folder with a slash after it."""
    yield from (path.name for path in ROOT.iterdir() if path.is_file())
    for top in (*SOURCE_FOLDERS, ".github"):
        for folder, folders, files in os.walk(ROOT / top):
            folders[:] = set(folders) - MADE_BY_TOOLS
            yield from (f"{Path(folder).relative_to(ROOT).as_posix()}/{name}" for name in ("", *files))


PATHS = set(tree())
PAGES = sorted(path for path in PATHS if path.endswith(".md"))


@cache
def blocks(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def inline(page, *kinds):
    return [token for block in blocks(page) for token in block.children or () if token.type in kinds]


def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    tokens, counts = blocks(page), Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            counts[re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")] += 1
    return {f"{slug}-{repeat}" if repeat else slug for slug, count in counts.items() for repeat in range(count)}


def links(page):
    """Yield the target and the anchor of each relative link and image, the target as a path from the root."""
    for token in inline(page, "link_open", "image"):
        url = urlsplit(token.attrs.get("href") or token.attrs["src"])
        if not url.scheme:
            target = os.path.normpath(Path(page).parent / unquote(url.path)) if url.path else page
            yield Path(target).as_posix(), unquote(url.fragment)


def exists(path):
    return path in PATHS or f"{path}/" in PATHS


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not exists(target) or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_links_every_page_of_the_manual():
    manual = {page for page in PAGES if page.startswith("docs/")}
    assert ARCHITECTURE in manual
    assert manual <= {target for target, _ in links("README.md")}


@pytest.mark.parametrize("page", PAGES)
def test_paths_from_the_root_exist(page):
    code = [token.content for token in inline(page, "code_inline")]
    code += [block.content for block in blocks(page) if block.type in ("fence", "code_block")]
    named = re.findall(rf"(?<![\w./-])(?:{'|'.join(SOURCE_FOLDERS)})/[\w./-]*", "\n".join(code))
    paths = {path for path in named if MADE_BY_TOOLS.isdisjoint(path.split("/"))} - OF_OTHER_PROJECTS
    assert not [path for path in paths if not exists(path)]


def test_the_architecture_names_only_what_the_source_has():
    """That page gives most paths from inside a package, and names functions, classes and constants."""
    code = {token.content for token in inline(ARCHITECTURE, "code_inline")}
    paths = {text for text in code if re.fullmatch(r"[\w/]+(\.py|/)", text)}
    assert paths
    assert not [path for path in paths if not any(f"/{known}".endswith(f"/{path}") for known in PATHS)]

    sources = (path for path in PATHS if path.endswith(".py"))
    words = {word for path in sources for word in re.findall(r"\w+", (ROOT / path).read_text(encoding="utf-8"))}
    assert not {text.lstrip("@") for text in code if re.fullmatch(r"@?\w+", text)} - words


def test_the_table_of_settings_has_every_setting():
    section = (ROOT / "docs/python.md").read_text(encoding="utf-8").partition("\n## Settings\n")[2].partition("\n#")[0]
    first_cells = re.findall(r"^\|([^|]*)\|", section, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", "".join(first_cells))) == set(Settings.model_fields)


def test_the_manuals_pages_that_the_source_cites_exist():
    sources = [path for path in PATHS if path.endswith((".py", ".sh", ".c", ".h", ".toml", "Makefile"))]
    cited = {
        citation
        for path in sources
        for citation in re.findall(r"\b(docs/[\w-]+\.md)(?:#([\w-]+))?", (ROOT / path).read_text(encoding="utf-8"))
    }
    assert cited
    assert not [
        (page, anchor) for page, anchor in cited if not exists(page) or (anchor and anchor not in anchors(page))
    ]
