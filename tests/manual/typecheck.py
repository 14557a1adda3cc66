"""Check the manual's Python samples with `mypy --strict`: `python -m tests.manual.typecheck`."""

import shutil
import subprocess
import sys

from tests.manual.pages import TUTORIAL, blocks, file_name, samples
from tests.support.helpers import ROOT


def main():
    sources = {f"{name}.py": source for name, source in samples("python").items()}
    for number, (kind, source) in enumerate(blocks(TUTORIAL)):
        if kind == "python":
            if (name := file_name(source)) in sources:
                sources[f"tutorial_before_{number}.py"] = sources[name]
            sources[name] = source
    shutil.rmtree(folder := ROOT / "build/samples", ignore_errors=True)
    folder.mkdir(parents=True)
    for name, source in sources.items():
        (folder / name).write_text(source)
    # The OpenAI Agents SDK is not followed, for speed, so its decorators have no types.
    check = ["-m", "mypy", "--allow-untyped-decorators"]
    return subprocess.call([sys.executable, *check, *sorted(folder.iterdir())], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
