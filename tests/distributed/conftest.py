"""`ranks.run`, for each driver and size of group."""

import functools

import pytest

from tests import ranks

_DRIVERS = ("host", "sim1", "sim3")
_SEVERAL = [(driver, world) for driver in _DRIVERS for world in (2, 3, 4)]
_SEVERAL += [("unified", 2), ("opencl", 2)]
_SEVERAL += [pytest.param(("sim3-1.1", 3), marks=pytest.mark.sweep)]
_name = "{0[0]}-{0[1]}".format


def _runner(driver, world):
    return functools.partial(ranks.run, world=world, driver=driver, TENON_STAGING="quiet")


@pytest.fixture(scope="module", params=[*((d, 1) for d in _DRIVERS), *_SEVERAL], ids=_name)
def on_ranks(request):
    return _runner(*request.param)


@pytest.fixture(scope="module", params=_SEVERAL, ids=_name)
def on_peers(request):
    return _runner(*request.param)
