"""The examples of docs/frameworks.md. torchtitan's needs files from its own repository."""

import pytest

from tests.docs import blocks, run_command
from tests.frameworks.packages import settings_for
from tests.support import once

pytestmark = [once, pytest.mark.sweep]


@pytest.mark.parametrize(("index", "framework"), [(0, "deepspeed"), (1, "lightning")])
def test_the_example_trains_on_the_device(tmp_path, index, framework):
    (tmp_path / "train.py").write_text(blocks("frameworks.md", "python")[index])
    launch = "torchrun --standalone --nproc-per-node 2 train.py"
    done = run_command(launch, tmp_path, TENON_DRIVER="host", **settings_for(framework))
    assert "tenon:0" in done.stdout
