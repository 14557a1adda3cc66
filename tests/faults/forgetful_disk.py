"""Storage that, in a power cut, loses or tears whatever was not synced."""

import os
import shutil
import subprocess
from pathlib import Path

SECTOR = 512


class ForgetfulDisk:
    """The folder `root`, for a process that runs with `env`. See note_syncs.c for the notes."""

    def __init__(self, scratch, dice):
        self.root, self.notes, self.dice = scratch / "disk", scratch / "synced", dice
        library, source = scratch / "note_syncs.so", Path(__file__).with_name("note_syncs.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        self.env = {
            "LD_PRELOAD": str(library),
            "SYNCED_FROM": str(self.root.resolve()),
            "SYNCED_TO": str(self.notes),
        }
        self._held = []
        self.notes.mkdir()
        self.root.mkdir()

    def cut_power(self):
        """Call it once the process is dead. Half of all cuts keep nothing but what was synced."""
        self.luck = self.dice.choice([0, 0, 0.5, 0.9])
        self.live = {path.stat().st_ino: path for path in (self.root, *self.root.rglob("*"))}
        self.lay_out(self._survivors(self.root.stat().st_ino))

    def lay_out(self, files):
        """Replace all that is on the disk with `files`, by name, as if they had been synced."""
        while self._held:
            os.close(self._held.pop())
        for folder in (self.root, self.notes):
            shutil.rmtree(folder)
        self.notes.mkdir()
        self._lay_out(self.root, files)

    def _survivors(self, inode):
        """A file's bytes, or a folder's entries by name."""
        live = self.live.get(inode, self.notes / f"link-{inode}")
        if not (live.is_dir() or (self.notes / f"folder-{inode}").exists()):
            return self._torn(
                self._noted("bytes", inode), live.read_bytes() if live.exists() else b""
            )
        lines = self._noted("names", inode).decode().splitlines()
        synced = {name: int(number) for number, name in (line.split(" ", 1) for line in lines)}
        now = {path.name: path.stat().st_ino for path in live.glob("*")}
        chosen = {
            name: self._either(synced.get(name), now.get(name)) for name in sorted(synced | now)
        }
        return {name: self._survivors(number) for name, number in chosen.items() if number}

    def _torn(self, synced, now):
        size = len(self._either(synced, now))
        if synced == now:
            return now
        sectors = (
            self._either(
                synced[at : at + SECTOR], now[at : at + SECTOR] or synced[at : at + SECTOR]
            )
            for at in range(0, size, SECTOR)
        )
        return b"".join(sector.ljust(SECTOR, b"\0") for sector in sectors)[:size]

    def _either(self, synced, now):
        return now if self.dice.random() < self.luck else synced

    def _noted(self, kind, inode):
        note = self.notes / f"{kind}-{inode}"
        return note.read_bytes() if note.exists() else b""

    def _lay_out(self, path, content):
        """What survived is on the disk, so it counts as synced. Return its inode's number."""
        if isinstance(content, bytes):
            path.write_bytes(content)
            (self.notes / f"link-{path.stat().st_ino}").hardlink_to(path)
            kind, noted = "bytes", content
        else:
            path.mkdir()
            # As in note_syncs.c: it is still known for a folder if the server removes it.
            self._held.append(os.open(path, os.O_RDONLY))
            (self.notes / f"folder-{path.stat().st_ino}").touch()
            lines = [
                f"{self._lay_out(path / name, each)} {name}\n" for name, each in content.items()
            ]
            kind, noted = "names", "".join(lines).encode()
        (self.notes / f"{kind}-{path.stat().st_ino}").write_bytes(noted)
        return path.stat().st_ino
