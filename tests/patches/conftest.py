import importlib

import pytest


@pytest.fixture(autouse=True)
def _as_before_any_compilation(monkeypatch):
    """The first torch.compile of a process wraps this target, over Tenon's patch."""
    sgd = importlib.import_module("torch.optim.sgd")
    if getattr(sgd._fused_sgd, "_torchdynamo_disable", False):
        monkeypatch.setattr(sgd, "_fused_sgd", sgd._fused_sgd.__wrapped__)
