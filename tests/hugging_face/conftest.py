import os
from unittest import mock

import pytest

from tests.hugging_face import models
from tests.ranks import Ranks


@pytest.fixture(autouse=True)
def _fresh_state():
    with mock.patch.dict(os.environ):
        yield
    models.forget_state()


@pytest.fixture(scope="session")
def on_two_ranks():
    """Ranks for these tests alone, since Accelerate leaves state behind."""
    pools = {}

    def run(driver, body, *args):
        pool = pools.pop(driver, None) or Ranks(2, driver, TENON_STAGING="quiet")
        try:
            results = pool.run(models.as_rank, body, *args)
        except BaseException:
            pool.close()
            raise
        pools[driver] = pool
        return results

    yield run
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    models.save_pretrained(folder)
    return folder
