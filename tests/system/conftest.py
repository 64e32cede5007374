import signal

import pytest

from tests.system.processes import Processes

# A shell starts a background command with SIGINT ignored, and the jobs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def processes(tmp_path_factory, here):
    with Processes(tmp_path_factory.mktemp("logs")) as running:
        yield running
