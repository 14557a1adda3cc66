"""The manual's pages, and the samples on them."""

import re

from tests.support.helpers import ROOT

TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page):
    """Each fenced block's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)


def samples(language):
    """Those that stand alone, by name. The tutorial's build on each other."""
    return {
        f"{page.stem.replace('-', '_')}_{number}": source
        for page in PAGES
        for number, (kind, source) in enumerate(blocks(page))
        if kind == language and page != TUTORIAL
    }


def file_name(source):
    """A sample of the tutorial begins with the name to save it under."""
    return re.match(r"# (\w+\.py)\n", source)[1]
