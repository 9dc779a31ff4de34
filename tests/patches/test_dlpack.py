import pytest
import torch

from tests.support import assert_matches, once, put, ramp, run_python
from torch_tenon import patches


def test_from_dlpack_shares_a_tensors_memory():
    tensor = ramp(3, 4).to("tenon:1")
    alias = torch.from_dlpack(tensor[1:].T)
    assert alias.device == tensor.device
    alias.zero_()
    assert_matches(tensor, ramp(3, 4) * torch.tensor([[1], [0], [0]]))


def test_stock_does_not_know_the_device():
    with patches.disabled("dlpack"), pytest.raises(ValueError, match="Unknown device type tenon"):
        torch.from_dlpack(put(ramp(2)))


def test_cpu_tensors_are_exported_as_before():
    assert ramp(2).__dlpack_device__() == (torch.utils.dlpack.DLDeviceType.kDLCPU, 0)
    assert torch.from_dlpack(torch.to_dlpack(ramp(2))).tolist() == [1, 2]


@once
def test_export_waits_for_the_current_stream():
    code = """
        import torch, torch_tenon

        def read_on_another_stream(export):
            x, ones = torch.zeros(2, device="tenon"), torch.ones(2, device="tenon")
            torch.tenon.synchronize()
            with torch.tenon.stream(torch.tenon.Stream(priority=-3)):
                x.copy_(ones)
                capsule = export(x)
            seen = torch.from_dlpack(capsule).tolist()
            torch.tenon.synchronize()
            return seen

        for export in (lambda x: x.__dlpack__(), lambda x: torch.utils.dlpack.to_dlpack(x)):
            assert read_on_another_stream(export) == [1, 1]
        with torch_tenon.patches.disabled("dlpack"):
            assert read_on_another_stream(torch.to_dlpack) == [0, 0]
    """
    run_python(code, TENON_DRIVER="sim", TENON_SIM_SLOW_PRIORITY_MS="500")
