"""The manual's pages, and the samples on them."""

import re
import shutil
import subprocess

from tests.released import RELEASES
from tests.support.helpers import ROOT

RELEASE = RELEASES[-1]
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page):
    """Each fenced block's language and text."""
    return re.findall(
        r"^```(\w*)\n(.*?)^```", page if isinstance(page, str) else page.read_text(), re.S | re.M
    )


def released_pages():
    """Each page's text at the last release, by its path. There are none without that commit.

    The page for contributors is left out: its samples are changes to that release's own source.
    """

    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout

    names = (
        git("ls-tree", "-r", "--name-only", RELEASE, "README.md", "docs")
        if shutil.which("git")
        else ""
    )
    return {
        ROOT / name: git("show", f"{RELEASE}:{name}")
        for name in names.split()
        if name.endswith(".md") and name != "docs/contributing.md"
    }


def samples(language, pages=None):
    """Those that stand alone, by name. The tutorial's build on each other."""
    return {
        f"{page.stem.replace('-', '_')}_{number}": source
        for page, text in ({page: page for page in PAGES} if pages is None else pages).items()
        for number, (kind, source) in enumerate(blocks(text))
        if kind == language and page != TUTORIAL
    }


def file_name(source):
    """A sample of the tutorial begins with the name to save it under."""
    return re.match(r"# (\w+\.py)\n", source)[1]
