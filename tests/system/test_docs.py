"""The docs' code runs, and the links, tests and messages that they name exist."""

import ast
import re
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from support.models import run_python

ROOT = Path(__file__).parents[2]
FOLDERS = ["benchmarks", "docs", "examples", "packages", "tests"]


@pytest.mark.no_fake_driver
def test_example_in_the_api_runs():
    """integrations/test_examples.py runs the README's."""
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    result = run_python("-c", "\n".join(examples))
    assert result.returncode == 0, result.stderr


@pytest.mark.tooling
def test_each_promise_names_tests_that_exist():
    tests = ROOT / "tests"
    named = set(re.findall(r"`(test_\w+)`", (tests / "README.md").read_text("utf-8")))
    sources = "".join(path.read_text("utf-8") for path in tests.rglob("test_*.py"))
    assert len(named) > 40
    assert named - set(re.findall(r"^def (test_\w+)", sources, re.MULTILINE)) == set()


def parse(page):
    from markdown_it import MarkdownIt  # here, because the platforms' environments lack it

    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def links(page):
    for block in parse(page):
        for token in block.children or ():
            if token.type in ("link_open", "image"):
                yield token.attrs.get("href") or token.attrs["src"]


def anchors(page):
    """As GitHub makes them from headings."""
    titles = [text for before, text in pairwise(parse(page)) if before.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.content.lower()).replace(" ", "-") for title in titles}


def resolves(page, link):
    address = urlsplit(link)
    if address.scheme:
        return True
    target = page.parent / unquote(address.path) if address.path else page
    return target.exists() and (not address.fragment or address.fragment in anchors(target))


@pytest.mark.tooling
def test_every_relative_link_and_anchor_resolves():
    pages = [
        *ROOT.glob("*.md"),
        *(page for name in FOLDERS for page in ROOT.glob(f"{name}/**/*.md")),
    ]
    found = [(page, link) for page in pages for link in links(page)]
    assert len(found) > 50
    assert [f"{page}: {link}" for page, link in found if not resolves(page, link)] == []


@pytest.mark.tooling
def test_messages_in_troubleshooting_are_the_products():
    texts = [path.read_text("utf-8") for path in ROOT.glob("packages/*/native/**/*.c")]
    for path in ROOT.glob("packages/*/src/**/*.py"):
        # Parsing joins the pieces of a message that spans lines.
        nodes = ast.walk(ast.parse(path.read_bytes()))
        texts += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    product = "\n".join(texts)
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    quoted = re.findall(r"^\| `(.+?)` \|", page, re.MULTILINE)
    assert len(quoted) > 20
    pieces = [piece.strip() for message in quoted for piece in message.split("…")]
    assert [piece for piece in pieces if piece not in product] == []
