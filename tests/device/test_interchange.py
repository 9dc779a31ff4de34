"""Tensors that leave the process or the library."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.support import assert_matches, once, put, ramp, run_python


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


@pytest.mark.parametrize("source", ["cpu", "tenon:1"])
@pytest.mark.parametrize("target", [None, "cpu", "tenon", torch.device("tenon:1")])
def test_load_maps_storages_and_keeps_them_shared(source, target):
    base = ramp(4, 5).to(source)
    whole, column = torch.load(saved((base, base[1:, 2])), map_location=target)
    assert whole.device == torch.empty(0, device=target or source).device
    whole.neg_()
    torch.testing.assert_close(column.cpu(), -ramp(4, 5)[1:, 2])


def test_loading_onto_a_missing_device_is_an_error():
    with pytest.raises(RuntimeError, match="no device tenon:50"):
        torch.load(saved(ramp(2)), map_location="tenon:50")


@once
def test_a_file_opens_where_tenon_is_not_installed(tmp_path):
    torch.save({"x": put(ramp(3)), "p": torch.nn.Parameter(put(ramp(2)))}, tmp_path / "file.pt")
    done = run_python(
        f"""
        import sys, torch
        loaded = torch.load({str(tmp_path / "file.pt")!r}, map_location="cpu")
        print(loaded["x"].tolist(), loaded["p"].tolist(), "torch_tenon" in sys.modules)
        """
    )
    assert done.stdout == "[1.0, 2.0, 3.0] [1.0, 2.0] False\n"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_duplicates_are_apart_and_on_the_same_device(duplicate):
    original = ramp(3, 4).to("tenon:1").t()
    twin = duplicate(original)
    original.zero_()
    assert (twin.device, twin.stride()) == (original.device, original.stride())
    assert_matches(twin, ramp(3, 4).t())


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64, torch.complex64])
def test_byteswap_matches_numpy(dtype):
    want = ramp(3, 4).to(dtype)
    got = want.to("tenon:1").clone()
    got.untyped_storage().byteswap(dtype)
    assert got.cpu().numpy().tobytes() == want.numpy().byteswap().tobytes()


def test_printing():
    assert repr(put(torch.tensor([1.5, -2.0]))) == "tensor([ 1.5000, -2.0000], device='tenon:0')"
    assert f"{put(torch.tensor(2.5)):.2f}" == "2.50"
    assert "..." in repr(put(ramp(100, 100)))


def test_dlpack_capsule_shares_memory():
    x = put(ramp(3, 4))
    view = torch.from_dlpack(torch.utils.dlpack.to_dlpack(x[1:, ::2]))
    view.mul_(-1)
    want = ramp(3, 4)
    want[1:, ::2] *= -1
    assert_matches(x, want)


def test_numpy_says_to_copy_first():
    with pytest.raises(TypeError, match=r"Tensor\.cpu\(\)"):
        put(ramp(2)).numpy()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_forked_loader_workers_yield_pinned_batches():
    data = ramp(10, 3)
    assert_matches(put(data) * 2, data * 2)
    loader = DataLoader(
        TensorDataset(data), 4, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    batches = [batch for (batch,) in loader]
    assert all(batch.is_pinned() for batch in batches)
    assert_matches(torch.cat([batch.tenon(non_blocking=True) for batch in batches]), data)
