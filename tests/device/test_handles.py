"""`buffer_of` and `external_work` on any driver. tests/custom hands them to libraries."""

import ctypes

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import DeviceType

from tests.support import put, ramp

buffer_of = torch.tenon.buffer_of


def test_a_view_has_its_bases_memory_and_its_own_offset():
    x = put(ramp(6, 5).double())
    whole, part = buffer_of(x), buffer_of(x[2:, 3:].T)
    assert whole.memory is not None
    assert (part.memory, part.offset, part.device) == (whole.memory, whole.offset + 13 * 8, 0)
    assert part.address in (None, x.data_ptr() + 13 * 8)
    assert buffer_of(torch.nn.Parameter(x)) == whole
    if torch.tenon.get_device_properties(0).host_addressable:
        torch.tenon.current_stream().synchronize()
        assert ctypes.c_double.from_address(part.address).value == 14


def test_an_empty_tensor_has_only_a_device():
    last = torch.tenon.device_count() - 1
    x = torch.empty(4, device=f"tenon:{last}")
    assert buffer_of(x[2:2], write=True) == torch.tenon.Buffer(None, 0, last, None)


def test_only_a_write_is_a_change():
    x = put(ramp(4))
    buffer_of(x)
    assert x._version == 0
    buffer_of(x[1:], write=True)
    assert x._version == 1
    with torch.inference_mode():
        x = put(ramp(4))
        assert buffer_of(x, write=True) == buffer_of(x)


@pytest.mark.parametrize("write", [False, True])
def test_a_lazy_copy_gets_memory_that_it_keeps(write):
    x = put(ramp(4))
    y = torch._lazy_clone(x)
    before = buffer_of(y, write=write)
    y += 1
    assert buffer_of(y) == before != buffer_of(x)
    assert (x.tolist(), y.tolist()) == ([1, 2, 3, 4], [2, 3, 4, 5])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x.cpu(), "is on cpu, and not on the tenon device"),
        (lambda x: x.to("meta"), "is on meta"),
        (lambda x: FakeTensorMode().from_tensor(x), "only stands for another"),
        (torch._to_functional_tensor, "only stands for another"),
        (lambda x: torch.vmap(buffer_of)(x), "only stands for another"),
        (lambda x: torch.func.grad(buffer_of)(x), "only stands for another"),
        (lambda x: put(x.cpu().to_sparse()), "is sparse or nested"),
        (lambda x: torch.nested.nested_tensor([x, x]), "is sparse or nested"),
        (lambda x: torch.view_as_complex(x).conj(), "resolve_conj"),
        (lambda x: x._neg_view(), "resolve_neg"),
    ],
)
def test_a_tensor_whose_values_are_not_in_the_devices_memory_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        buffer_of(make(put(ramp(2))))


def test_other_mistakes_are_named():
    x = put(ramp(4))
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="Was the storage freed"):
        buffer_of(x)
    with pytest.raises(TypeError, match="takes a tensor, but got list"):
        buffer_of([x])
    with pytest.raises(ValueError, match="but got cpu"), torch.tenon.external_work("a", "cpu"):
        pass
    with pytest.raises(ValueError, match="needs a name"), torch.tenon.external_work(""):
        pass


def queue_of(device=None):
    with torch.tenon.external_work("a library", device) as queue:
        return queue


def test_the_queue_is_the_current_stream_of_the_device():
    last = torch.tenon.device_count() - 1
    default = queue_of(last)
    with torch.tenon.Stream(last):
        side = queue_of()
    assert default == queue_of(last)
    assert (side.context, side.device) == (default.context, last)
    assert side.stream not in (0, default.stream)


def test_the_statistics_and_the_profiler_name_the_work_even_if_it_raises():
    torch.tenon.reset_op_stats()
    with torch.profiler.profile() as profiler:
        with pytest.raises(KeyError), torch.tenon.external_work("a library"):
            raise KeyError
        queue_of()
        torch.tenon.synchronize()
    [row] = torch.tenon.op_stats()
    assert (row.op, row.route, row.portable, row.calls) == ("a library", "driver", False, 2)
    work = [each for each in profiler.events() if each.device_type == DeviceType.PrivateUse1]
    assert [each.name for each in work] == ["a library [driver]"] * 2
