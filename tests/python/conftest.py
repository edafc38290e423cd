"""`@pytest.mark.ranks(2, 3)` runs a test's body on that many real ranks, once on each transport."""

import inspect

import pytest

from cluster import TRANSPORTS, Cluster

_cluster = Cluster()


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*counts, transports): run the test on that many rank processes")


def pytest_unconfigure():
    _cluster.stop()


@pytest.fixture(scope="session")
def cluster():
    return _cluster


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        transports = marker.kwargs.get("transports", TRANSPORTS)
        worlds = [(count, name) for count in marker.args for name in (transports if count > 1 else ["auto"])]
        metafunc.fixturenames.append("world")
        metafunc.parametrize("world", worlds, ids=[f"{count}-{name}" for count, name in worlds])


def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    _cluster.run(pyfuncitem.obj, *pyfuncitem.callspec.params["world"], **arguments)
    return True
