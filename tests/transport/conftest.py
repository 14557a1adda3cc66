import functools

import pytest

from tests.support import helpers
from tests.support.mounted import mounted


def pytest_generate_tests(metafunc):
    """A test that asks for `served` runs against `cellkeep serve`, and against a mount."""
    if "served" in metafunc.fixturenames:
        is_ours = metafunc.definition.get_closest_marker("own_server")
        metafunc.parametrize("served", ["serve"] if is_ours else ["serve", "mount"], indirect=True)


@pytest.fixture
def served(request):
    def in_a_mount(path, agents, limits=None, cells=(), **options):
        return mounted(path, agents, limits=limits, cells=cells, **options)

    return functools.partial(helpers.served if request.param == "serve" else in_a_mount)
