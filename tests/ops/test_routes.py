import contextlib

import pytest
import torch

from tests.support import DRIVERS, assert_matches, once, put, ramp, run_python


def routes():
    return {(row.op, row.route): row for row in torch.tenon.op_stats()}


def test_stats_count_calls_and_staged_bytes_costliest_first():
    x = put(ramp(10, 100))
    torch.tenon.reset_op_stats()
    x[2:4].i0()
    x[2:4].i0()
    x[0].polygamma_(1)
    borrows = torch.tenon.get_device_properties().host_addressable
    row = routes()["aten::i0", "borrowed" if borrows else "staged"]
    assert row.calls == 2
    assert row.staged_bytes == (0 if borrows else 2 * 2 * 800)
    seconds = [row.seconds for row in torch.tenon.op_stats()]
    assert seconds == sorted(seconds, reverse=True)
    assert len(seconds) == 2


def test_staging_fetches_a_pointwise_out_only_if_it_is_an_input_too():
    values = ramp(2, 100) / 100
    x, out = put(values), put(values)
    torch.tenon.reset_op_stats()
    torch.i0(x, out=out)
    [row] = torch.tenon.op_stats()
    assert row.staged_bytes == (0 if row.route == "borrowed" else 2 * 800)
    torch.i0(x[0], out=x[0])
    torch.testing.assert_close(out.cpu(), values.i0())
    torch.testing.assert_close(x.cpu(), torch.stack([values[0].i0(), values[1]]))


@once
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_host_driver_multiplies_matrices(dtype):
    layer = torch.nn.Linear(64, 96, device="tenon", dtype=dtype)
    x = torch.randn(3, 48, 64, device="tenon", dtype=dtype, requires_grad=True)
    torch.tenon.reset_op_stats()
    (layer(x) @ layer(x).mT).sum().backward()
    products = {key for key in routes() if "mm" in key[0]}
    assert products == {(f"aten::{op}.out", "driver") for op in ("mm", "addmm", "bmm")}


@once
def test_staging_warns_once_or_is_refused():
    code = """
        import torch, torch_tenon
        x = torch.ones(2).tenon()
        print(x.lgamma().tolist(), x.erfinv().cpu().isinf().all().item())
    """
    warned = run_python(code, **DRIVERS["sim1"])
    assert warned.stdout == "[0.0, 0.0] True\n"
    assert warned.stderr.count("so it is staged") == 1
    refused = run_python(code, check=False, **DRIVERS["sim1"], TENON_STAGING="error")
    assert "aten::lgamma: the sim driver has no kernel" in refused.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + ramp(3),
        lambda x: ramp(3) + x,
        lambda x: x + ramp(3).to("tenon:1"),
        lambda x: x * torch.tensor(2.0, device="tenon:1"),
        lambda x: torch.tensor(1.0).add_(x[0]),
        lambda x: torch.cat([x, ramp(3)]),
        lambda x: torch.add(x, x, out=torch.empty(3)),
        lambda x: x[None] @ ramp(3, 3),
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch._foreach_add_([x, x.clone()], [x.clone(), ramp(3)]),
    ],
)
def test_mixed_devices_are_refused_by_name(mix):
    with pytest.raises(RuntimeError, match=r"(?s)same device.*tenon:"):
        mix(put(ramp(3)))


def test_cpu_scalars_and_indices_are_accepted():
    table, x = torch.tensor([9.0, 0.25, -3.0]), ramp(2, 3)
    assert_matches(put(x) * table[1], x * 0.25)
    assert_matches(table[2] - put(x), -3 - x)
    assert_matches(put(x).div_(table[2]), x / -3)
    assert_matches(put(x)[:, torch.tensor([2, 0])], x[:, [2, 0]])
    assert_matches(put(x)[x > 4], x[x > 4])


@pytest.mark.parametrize("home", ["cpu", "tenon:0"])
@pytest.mark.parametrize(
    "fill",
    [
        lambda x, index, value: x[1:].fill_(value),
        lambda x, index, value: x.index_fill_(0, index, value),
        lambda x, index, value: x.masked_fill_(x > 1, value),
        lambda x, index, value: x.index_put_((index,), value),
    ],
)
def test_a_value_to_fill_with_may_be_on_any_device(fill, home):
    x = ramp(3).to(home)
    fill(x, torch.tensor([1, 2], device=home), torch.tensor(7.0, device="tenon:1"))
    assert x.tolist() == [1, 7, 7]


@pytest.mark.parametrize("device", ["cpu", "tenon:0", "tenon:1"])
def test_a_device_argument_places_the_result(device):
    with torch.library._scoped_library("tenon_test", "DEF") as library:
        library.define("twice(Tensor x, Device device) -> Tensor")
        library.impl("twice", lambda x, device: (2 * x).to(device), "CPU")
        result = torch.ops.tenon_test.twice(put(ramp(2)), device)
    assert (result.device, result.tolist()) == (torch.device(device), [2, 4])


def test_another_librarys_cpu_operator_runs():
    with torch.library._scoped_library("tenon_test", "DEF") as library:
        library.define("shift(Tensor x, Tensor(a!) total) -> Tensor")
        library.impl("shift", lambda x, total: x.roll(1) + 0 * total.add_(x.sum()), "CPU")
        library.define("nowhere(Tensor x) -> Tensor")
        total = put(torch.ones(()))
        assert_matches(torch.ops.tenon_test.shift(put(ramp(3)), total), ramp(3).roll(1))
        assert total.item() == 7
        with pytest.raises(
            NotImplementedError, match="tenon_test::nowhere cannot run on the tenon"
        ):
            torch.ops.tenon_test.nowhere(total)


def test_cpu_autocast_does_not_reach_borrowed_kernels():
    x, weight = torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3)
    with torch.autocast("cpu"):
        got = torch.conv_transpose2d(put(x), put(weight).transpose(0, 1))
    assert_matches(got, torch.conv_transpose2d(x, weight.transpose(0, 1)))


def test_deterministic_mode_fills_new_memory():
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty(5, device="tenon").isnan().all()
        assert put(torch.tensor([1], dtype=torch.int16)).resize_(3).tolist() == [1, 32767, 32767]
    finally:
        torch.use_deterministic_algorithms(False)


def test_deterministic_mode_keeps_duplicate_indices_from_the_drivers_own_kernel():
    table, index, values = torch.zeros(3, 4), torch.tensor([2, 0, 2, 2]), ramp(4, 4)
    on_device = [put(each) for each in (table, index, values)]
    torch.tenon.reset_op_stats()
    torch.use_deterministic_algorithms(True)
    try:
        got = on_device[0].index_add(0, *on_device[1:])
    finally:
        torch.use_deterministic_algorithms(False)
    rows = [row for row in torch.tenon.op_stats() if "index_add" in row.op]
    assert [row.portable or row.route != "driver" for row in rows] == [True]
    assert_matches(got, table.index_add(0, index, values))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1:], torch.Tensor.untyped_storage])
def test_an_input_that_a_cpu_kernel_keeps_holds_its_values(keep, fails, lazy):
    kept = []

    def remember(x):
        kept.append(keep(x))
        assert not fails
        return x + 1

    with torch.library._scoped_library("tenon_test", "DEF") as library:
        library.define("remember(Tensor x) -> Tensor")
        library.impl("remember", remember, "CPU")
        x = torch.full((256,), 7, dtype=torch.uint8, device="tenon")
        x = x._lazy_clone() if lazy else x
        with pytest.raises(AssertionError) if fails else contextlib.nullcontext():
            torch.ops.tenon_test.remember(x)
    x.untyped_storage().resize_(0)
    others = [torch.full((256,), 1, dtype=torch.uint8, device="tenon") for _ in range(4)]
    assert set(kept[0].tolist()) == {7}
    del others, x
    torch.tenon.empty_cache()
    assert set(kept[0].tolist()) == {7}
