import pytest

from tests.cluster import services
from tests.cluster.nodes import Node


@pytest.fixture(scope="session")
def postgres():
    with services.postgres_server() as server:
        yield server


@pytest.fixture
def database(postgres):
    return postgres.new_database()


@pytest.fixture
def start_node(tmp_path, database):
    nodes = []

    def start(app, name, *options):
        nodes.append(node := Node(app, tmp_path, name, database, *options, quick=True))
        node.start()
        return node

    yield start
    for node in nodes:
        node.close()
