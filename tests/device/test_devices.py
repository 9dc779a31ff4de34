import pytest
import torch
from torch import nn

from tests.support import assert_matches, once, put, ramp, run_python


def test_torch_accelerator_is_tenon():
    assert torch.accelerator.current_accelerator().type == "tenon"
    assert torch.accelerator.device_count() == torch.tenon.device_count() >= 2
    assert torch.get_device_module("tenon") is torch.tenon
    assert torch.complex128 in torch.accelerator.get_device_capability()["supported_dtypes"]


def test_properties_describe_the_device():
    properties = torch.tenon.get_device_properties(1)
    free, total = torch.tenon.mem_get_info(1)
    assert 0 < free <= total == properties.total_memory
    assert properties.name == torch.tenon.get_device_name("tenon:1") != ""


def test_device_context_sets_and_restores_the_current_device():
    with torch.tenon.device(1):
        assert torch.empty(1, device="tenon").device == torch.device("tenon:1")
        with torch.tenon.device(None), torch.tenon.device_of(torch.empty(1)):
            assert torch.accelerator.current_device_index() == 1
        with torch.tenon.device_of(torch.empty(1, device="tenon:0")):
            assert torch.tenon.current_device() == 0
        assert torch.tenon.current_device() == 1
    assert torch.tenon.current_device() == 0


def test_results_stay_on_their_arguments_device():
    x = ramp(3, 3).to("tenon:1").requires_grad_()
    y = (x @ x).sin().sum()
    y.backward()
    assert y.device == x.grad.device == torch.device("tenon:1")
    assert torch.tenon.current_device() == 0


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.empty(1, device="tenon:99"),
        lambda: torch.tenon.set_device(99),
        lambda: torch.tenon.Stream(99),
        lambda: torch.tenon.memory_stats(99),
        lambda: torch.Generator("tenon:99"),
        lambda: torch.accelerator.set_device_index(99),
    ],
)
def test_a_bad_index_is_named(use):
    with pytest.raises(RuntimeError, match="no device tenon:99"):
        use()


def test_another_kind_of_device_is_named():
    with pytest.raises(ValueError, match="Expected a tenon device, but got cpu"):
        torch.tenon.set_device("cpu")


def test_tensor_and_module_methods():
    x = ramp(2).tenon(1)
    assert x.is_tenon
    assert x.device == torch.device("tenon:1")
    assert nn.Linear(2, 2).tenon().weight.is_tenon


def test_moving_a_module_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    weight = model[1].weight = model[0].weight
    want = weight.detach().clone()
    model.to("tenon")
    assert model[0].weight is model[1].weight is weight
    assert_matches(weight, want)
    assert model.cpu()[0].weight is weight


@once
def test_use_after_fork_is_an_error_that_says_what_to_do():
    done = run_python("""
        import os, torch, torch_tenon

        def in_child(body):
            if os.fork() == 0:
                try:
                    print(body(), flush=True)
                except RuntimeError as error:
                    print(error, flush=True)
                os._exit(0)
            assert os.wait()[1] == 0

        in_child(lambda: torch.ones(3, device="tenon").sum().item())
        held = [torch.ones(3, device="tenon"), torch.ones(3).pin_memory()]
        in_child(lambda: held[0] + 1)
        in_child(lambda: (held.clear(), torch.manual_seed(1), torch.ones(2).sum().item())[-1])
    """)
    before_use, after_use, cpu_only = done.stdout.splitlines()
    assert before_use == "3.0"
    assert "forked" in after_use
    assert "'spawn'" in after_use
    assert cpu_only == "2.0"


@once
def test_import_after_a_backward_pass_explains_itself():
    done = run_python("""
        import torch
        x = torch.ones(1, requires_grad=True)
        x.sum().backward()
        import torch_tenon
        x.sum().backward()
        try:
            torch.ones(1, device="tenon")
        except RuntimeError as error:
            print(torch.tenon.is_available(), error)
    """)
    assert done.stdout.startswith("False")
    assert "imported after a backward pass" in done.stdout
    assert "imported after a backward pass" in done.stderr


@once
@pytest.mark.parametrize(
    ("name", "value"), [("TENON_DEVICE_COUNT", "several"), ("TENON_STAGING", "sometimes")]
)
def test_a_malformed_setting_is_named_at_first_use(name, value):
    done = run_python(
        "import torch, torch_tenon; torch.ones(1).tenon()", check=False, **{name: value}
    )
    error = done.stderr.splitlines()[-1]
    assert error.startswith("RuntimeError")
    assert name in error
    assert value in error


def test_copies_between_devices_convert_and_keep_layout():
    source = put(ramp(4, 6))
    assert_matches(source.to("tenon:1"), ramp(4, 6))
    assert_matches(source[:, ::2].to("tenon:1", torch.int32), ramp(4, 6)[:, ::2].int())
    target, want = torch.zeros(4, 6, device="tenon:1"), torch.zeros(4, 6)
    target[1:, 1::2].copy_(source[0, :3])
    want[1:, 1::2].copy_(ramp(3))
    assert_matches(target, want)


@pytest.mark.filterwarnings("ignore:Complex.* support is experimental")
def test_the_capability_lists_the_dtypes_that_can_be_used():
    supported = torch.accelerator.get_device_capability()["supported_dtypes"]
    assert {torch.bool, torch.uint16, torch.bfloat16, torch.float8_e5m2, torch.complex64} <= set(
        supported
    )
    for dtype in supported:
        assert torch.ones(2, device="tenon").to(dtype).to(torch.complex64).tolist() == [1, 1]
