import pytest

from tests.support import helpers
from tests.support.mounted import mounted


def pytest_generate_tests(metafunc):
    """A test that asks for `served` runs against one process, a second worker, and a mount."""
    if "served" in metafunc.fixturenames:
        is_ours = metafunc.definition.get_closest_marker("own_server")
        metafunc.parametrize("served", list(WAYS)[: 2 if is_ours else 3], indirect=True)


def in_a_mount(path, agents, limits=None, cells=(), **options):
    return mounted(path, agents, limits=limits, cells=cells, **options)


WAYS = {"serve": helpers.served, "workers": helpers.served_from_afar, "mount": in_a_mount}


@pytest.fixture
def served(request):
    return WAYS[request.param]
