"""The tutorial, followed from top to bottom. In what a command prints, `...` stands for anything."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.manual.pages import TUTORIAL, blocks, file_name
from tests.support.processes import ServerProcess, free_port


class Reader:
    def __init__(self, folder):
        self.folder, self.port, self.server, self.is_stale = folder, free_port(), None, False
        self.env = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "CELLKEEP_URL": f"http://127.0.0.1:{self.port}",
            "no_proxy": "127.0.0.1",
        }

    def serve(self, options):
        """A restart after each saved file stands in for --reload, whose moment cannot be known."""
        self.stop()
        self.options, self.is_stale = [each for each in options if each != "--reload"], False
        self.server = ServerProcess(
            Path("app.py"), self.folder, *self.options, data="cellkeep-data", quick=True
        )
        self.server.port = self.port
        self.server.start()
        return self.server.announcement

    def stop(self):
        if self.server:
            self.server.kill()

    def save(self, source):
        (self.folder / file_name(source)).write_text(source)
        self.is_stale = True

    def type(self, command):
        if command.startswith("cellkeep serve app.py"):
            return self.serve(command.split()[3:])
        if self.is_stale:
            self.serve(self.options)
        if command.startswith("cellkeep restore"):
            while "Backed up" not in self.server.log:
                time.sleep(0.05)
        shell = ["sh", "-c", command]
        return subprocess.check_output(shell, cwd=self.folder, env=os.environ | self.env, text=True)


def fits(printed, shown):
    pattern = ".*".join(re.escape(piece.strip()) for piece in shown.split("..."))
    return not shown or re.fullmatch(pattern, printed.strip(), re.S)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_each_command_prints_what_the_tutorial_shows(tmp_path):
    (folder := tmp_path / "shop").mkdir()
    reader = Reader(folder)
    try:
        for kind, text in blocks(TUTORIAL):
            text = text.replace("8484", str(reader.port))
            if kind == "python":
                reader.save(text)
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.M):
                printed = reader.type(command)
                # A person types more slowly than a workflow moves on.
                for _ in range(20 * bool(re.search("show|list_orders$|approve", command))):
                    printed = printed if fits(printed, shown) else reader.type(command)
                assert fits(printed, shown), (command, printed)
    finally:
        reader.stop()
