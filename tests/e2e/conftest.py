"""One Ray cluster, in a process of its own, for all the tests that need just any."""

import pytest

from tests.e2e.clusters import SharedCluster


@pytest.fixture(scope="session")
def shared_cluster():
    shared = SharedCluster()
    yield shared
    shared.stop()


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    shared_cluster.start()
    return shared_cluster


@pytest.fixture(scope="module")
def no_cluster(shared_cluster):
    """For modules that start their own: a small machine runs one at a time."""
    shared_cluster.stop()
