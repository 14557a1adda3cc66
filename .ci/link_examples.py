"""MkDocs hooks. The manual links to examples/, which is outside docs/, so the site gets a copy."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    for path in sorted(ROOT.glob("examples/**/*")):
        if path.suffix in (".py", ".js", ".json", ".sh"):
            name = path.relative_to(ROOT).as_posix()
            files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("../examples/", "examples/")
