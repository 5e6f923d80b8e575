import pytest

from tests.helpers.distributed.ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """A function from a number of processes to those processes, which restart after a failure."""
    started = {}

    def of_size(count):
        if count not in started or not started[count].processes:
            started[count] = Ranks(count, str(tmp_path_factory.mktemp("gloo") / "store"))
        return started[count]

    yield of_size
    for group in started.values():
        group.stop()
