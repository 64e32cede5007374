import pytest

from tests.system.processes import Processes


@pytest.fixture
def processes(tmp_path_factory, here):
    with Processes(tmp_path_factory.mktemp("logs")) as running:
        yield running
