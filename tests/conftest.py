import gc
import os
import shutil
import signal
import subprocess

import pytest
from hypothesis import settings

from tests.support.helpers import ROOT, THOROUGH
from tests.support.processes import ServerProcess

pytest.register_assert_rewrite("tests.support.lock_contract")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=3000)
settings.load_profile("seeded")
# A shell's background jobs ignore Ctrl-C, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tests start hundreds of interpreters, and each would compile all of cellkeep again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, pytestconfig):
    if not pytestconfig.getoption("--real-model"):
        # Each HTTP client would parse the machine's bundle, and the tests call only loopback.
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
        monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    for name in list(os.environ):
        if name.startswith("CELLKEEP_") and not name.startswith("CELLKEEP_TEST_"):
            monkeypatch.delenv(name)


@pytest.fixture
def server_process(tmp_path):
    """Start `cellkeep serve` on an app; whatever is left running is killed afterwards."""
    started = []

    def start(app, *options, **settings):
        started.append(server := ServerProcess(app, tmp_path, *options, quick=True, **settings))
        server.start()
        return server

    yield start
    for server in started:
        server.kill()


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]
    if os.uname().sysname != "Linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs Linux, and the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture
def node():
    """Run a file or source text with the packages of tests/js, and fail if it does."""
    folder = ROOT / "tests/js"
    if not (shutil.which("node") and (folder / "node_modules").exists()):
        pytest.skip("needs node, and `npm install --prefix tests/js`")

    def run(*arguments, env=None, source=None):
        outcome = subprocess.run(
            ["node", *map(str, arguments)],
            cwd=folder,
            env={**os.environ, **(env or {})},
            input=source,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert outcome.returncode == 0, outcome.stdout + outcome.stderr
        return outcome.stdout

    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return _refuse_skip_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _refuse_skip_in_ci(report)


def _refuse_skip_in_ci(report):
    if report.skipped and os.environ.get("CELLKEEP_TEST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure here: {report.longrepr}"
    return report


def pytest_xdist_auto_num_workers():
    """Many tests wait on other processes, so one more worker than cores keeps the cores busy."""
    return int(os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS") or os.cpu_count() + 1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not THOROUGH:
        pytest.skip("slow; CELLKEEP_TEST_THOROUGH=1 runs it, as CI does")


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all that the tests imported.


def pytest_addoption(parser):
    parser.addoption("--real-model", metavar="NAME", help="also test NAME at OPENAI_BASE_URL")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "test_real_model.py" and not config.getoption("--real-model"):
        return True
    return None
