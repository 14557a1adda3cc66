import contextlib
import dataclasses
import pathlib
import shutil

import pytest

from tests.support.processes import free_port
from tests.support.s3 import remote_at, s3_server


@dataclasses.dataclass
class Place:
    """A target's address, and the folder in which its files end up."""

    address: str
    files: pathlib.Path

    def names(self):
        return {str(p.relative_to(self.files)) for p in self.files.rglob("*") if p.is_file()}


class Bucket(Place):
    def __init__(self, folder, port):
        super().__init__("store:bucket/my app", folder / "bucket/my app")
        self._folder, self._port, self._running = folder, port, contextlib.ExitStack()

    def start(self):
        self.process = self._running.enter_context(s3_server(self._folder, self._port))

    def stop(self):
        self._running.close()


@pytest.fixture
def bucket_in(monkeypatch):
    if not shutil.which("rclone"):
        pytest.skip("needs rclone 1.65 or later")
    for name, value in remote_at(port := free_port()).items():
        monkeypatch.setenv(name, value)
    with contextlib.ExitStack() as cleanup:

        def start(folder):
            cleanup.callback((bucket := Bucket(folder / "s3", port)).stop)
            bucket.start()
            return bucket

        yield start


@pytest.fixture
def bucket(bucket_in, tmp_path):
    return bucket_in(tmp_path)


@pytest.fixture
def place_in(request):
    if request.param == "S3":
        return request.getfixturevalue("bucket_in")
    return lambda folder: Place(str(folder / "my backup"), folder / "my backup")


@pytest.fixture
def place(place_in, tmp_path):
    return place_in(tmp_path)


def pytest_generate_tests(metafunc):
    if "place_in" in metafunc.fixturenames:
        metafunc.parametrize("place_in", ["folder", "S3"], indirect=True)


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"
