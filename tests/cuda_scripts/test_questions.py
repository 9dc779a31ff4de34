"""A script that asks where a tensor is gets CUDA's answer, or a warning."""

import copy
import importlib.util
import inspect
import io
import pickle
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch._dynamo
import yaml

from tests.cuda_scripts.questions import QUESTIONS, TRACEABLE
from tests.support import assert_matches, needs_torchscript, ramp
from torch_tenon import patches

pytestmark = pytest.mark.usefixtures("as_cuda")

SOURCE = Path(__file__).with_name("questions.py")
# A file that names Tenon gets a subclass of str, at some of whose methods a newer Dynamo breaks.
TRACES_SUBCLASS = torch.__version__ < "2.14"


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


@pytest.fixture
def load(as_cuda, tmp_path, monkeypatch):
    def load(name, text):
        (path := tmp_path / "module.py").write_text(text)
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return vars(module)

    return load


@pytest.fixture(params=["knows_only_cuda", "names_tenon_too"])
def script(request, load, tmp_path):
    """The questions, as a script's own. Dynamo remembers modules by their names."""
    extra = "# tenon\n" if request.param == "names_tenon_too" else ""
    return load(tmp_path.name, SOURCE.read_text() + extra)


def test_every_question_gets_cudas_answer(script):
    on_device, on_cpu = ramp(2).cuda(1), ramp(2)
    answers = {name: (ask(on_device), ask(on_cpu)) for name, ask in script["QUESTIONS"].items()}
    assert answers == dict.fromkeys(QUESTIONS, (True, False)) | {"equal_to_its_copy": (True, True)}


def test_compiled_code_gets_the_same_answers(script):
    whole = TRACES_SUBCLASS or "tenon" not in Path(script["__file__"]).read_text()
    branches = [script["branch_on"](ask) for ask in script["TRACEABLE"].values()]
    ask_all = torch.compile(
        lambda x: [each(x) for each in branches], backend="eager", fullgraph=whole
    )
    answers = [each.item() for each in ask_all(torch.zeros(1, device="cuda:1"))]
    assert dict(zip(TRACEABLE, answers, strict=True)) == dict.fromkeys(TRACEABLE, 1)


def test_so_does_code_between_graphs_and_it_is_compiled_once(script):
    questions = list(script["QUESTIONS"].values())

    @torch.compile(backend="eager")
    def step(x, device):
        kind = device.type
        with torch.autocast(kind, torch.bfloat16, enabled=kind == "cuda"):
            x = x @ x
            torch._dynamo.graph_break()
            x = x.float() + torch.ones(1, device=str(device))
        torch.cuda.synchronize()
        return x + (kind == "cuda"), [ask(x[0]) for ask in questions]

    x = torch.full((1, 1), 257.0, device="cuda:1")
    step(x, x.device)
    with torch.compiler.set_stance("fail_on_recompile"):
        result, answers = step(x, x.device)
    assert result.item() == 256**2 + 2
    assert all(answers)


def test_a_framework_that_knows_the_device_hears_the_truth_compiled_or_not(load):
    answers = "x + 1, x.device.type, f'{x.device}', x.is_cuda, torch.cuda.is_available()"
    ask = load("lightning.example", f"import torch\nask = lambda x: ({answers})")["ask"]
    for each in (ask, torch.compile(lambda x: ask(x), backend="eager", fullgraph=True)):
        kind, name, *flags = each(ramp(2).cuda())[1:]
        assert (kind[:], name[:], flags) == ("tenon", "tenon:0", [False, False])


MODEL = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return x.is_cuda, x.device.type == "cuda"
"""


def test_code_that_torch_calls_is_the_scripts_wherever_it_was_written(load):
    exec(MODEL, nameless := {})
    models = [nameless["Model"](), load("sched", MODEL)["Model"]()]
    for model in (*models, torch.fx.symbolic_trace(models[1])):
        assert model(ramp(2).cuda()) == (True, True)


def test_torch_hears_the_truth_under_the_scripts_function_mode():
    class Passes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    x = ramp(2).cuda()
    with Passes():
        assert x.is_cuda
        assert not eval("x.is_cuda", {"__name__": "torch.example", "x": x})


def test_a_switch_of_the_mapping_reaches_compiled_code():
    ask = torch.compile(lambda x: x + x.is_cuda, backend="eager")
    x = torch.zeros((), device="cuda")
    with patches.disabled("cuda_scripts"):
        assert ask(x).item() == 0
    assert ask(x).item() == 1


@pytest.mark.parametrize("device", [1, "cuda:1", None])
def test_compiled_code_may_change_the_current_device(device):
    @torch.compile(backend="eager")
    def step(x):
        with torch.cuda.device(device or x.device):
            return x + torch.ones(2, device="cuda")

    assert_matches(step(ramp(2).cuda(1)), ramp(2) + 1)
    assert torch.cuda.current_device() == 0


def test_a_tensors_device_name_can_be_passed_on(script):
    x = ramp(2).cuda(1)
    name, kind = (script["settings"](x)[key] for key in ("name", "kind"))
    assert torch.tenon.Stream(name).device == x.new(2, device=name).device == x.device
    assert torch.distributed._remote_device(f"rank:0/{name}").device() == x.device
    with warnings.catch_warnings(action="ignore"):
        assert ramp(2).pin_memory(kind).is_pinned(kind)
    assert torch.distributed.get_default_backend_for_device(x.device) == "nccl"
    assert torch.distributed.is_backend_available("nccl")


def test_a_script_may_ask_hugging_face():
    import accelerate.utils
    import transformers.utils

    assert transformers.utils.is_torch_cuda_available()
    assert accelerate.utils.is_cuda_available()
    assert not eval("is_cuda_available()", vars(accelerate.utils))
    assert "skipped" not in {patch.state for patch in patches.status() if "cuda" in patch.name}


def test_a_script_may_still_ask_for_the_device_by_its_own_name():
    def ask(x):
        name = str(x.device)
        same = x.device.type == "tenon" and name == "tenon:0" and x.device.type != "cpu"
        return x + (same and name.startswith("tenon") and "tenon" in name)

    for each in (ask, torch.compile(ask, backend="eager", fullgraph=TRACES_SUBCLASS)):
        assert_matches(each(ramp(2).cuda()), ramp(2) + 1)
    assert repr(torch.ones(1).cuda()) == "tensor([1.], device='tenon:0')"


def test_saved_settings_open_without_the_mapping_as_cudas(script):
    x = ramp(2).cuda(1)
    settings = script["settings"](x)
    torch.save([settings, x.device], file := io.BytesIO())
    for copied in (copy.deepcopy(settings), torch.load(io.BytesIO(file.getvalue()))[0]):
        assert copied == {"device": x.device, "name": "cuda:1", "kind": "cuda"}
    pickled = pickle.dumps(settings)
    patches.revert("cuda_scripts")
    want = {"device": torch.device("cuda:1"), "name": "cuda:1", "kind": "cuda"}
    assert torch.load(io.BytesIO(file.getvalue())) == [want, x.device]
    assert pickle.loads(pickled) == want


@pytest.mark.parametrize("script", ["knows_only_cuda"], indirect=True)
def test_names_are_plain_strings(script):
    assert yaml.safe_dump([script["settings"](ramp(2).cuda())["name"]]) == "- cuda:0\n"


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_generic_streams_and_events(device):
    want = torch.ones(1, device=device).device
    for given in (device, torch.device(device)):
        stream, event = torch.Stream(given, priority=0), torch.Event(device=given)
        event.record(stream)
        assert stream.device == event.device == want
        assert type(stream) is torch.Stream


def test_constructors_keep_their_errors_and_subclasses():
    class Timer(torch.Event):
        pass

    with pytest.raises(RuntimeError, match="Invalid device string: 'cuda:x'"):
        torch.device("cuda:x")
    with pytest.raises(TypeError):
        torch.Stream(colour="red")
    with pytest.raises(TypeError, match="immutable"):
        torch.device.type = None
    assert Timer("cuda").device.type == "cuda"
    patches.revert("cuda_scripts")
    assert type(Timer("tenon")) is Timer
    assert torch.device("cuda").type == "cuda" != torch.device("tenon").type
    assert inspect.isgetsetdescriptor(torch.device.type)


def asks_in_torchscript(x, kind: str):
    y = x + 1 if x.is_cuda else x
    y, device = y.type(torch.float32), x.device
    y = y * 2 if torch.is_autocast_enabled() else y
    return y + 1 if device.type == kind else y


@needs_torchscript
def test_torchscript_cannot_be_answered_so_each_line_that_asks_is_named_once():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("default")
        torch.jit.script(asks_in_torchscript)
    first = asks_in_torchscript.__code__.co_firstlineno
    named = [(w.filename, w.lineno) for w in seen if "the other branch" in str(w.message)]
    assert sorted(named) == [(__file__, first + line) for line in (1, 3, 4)]


def test_the_capability_is_below_that_of_every_cuda_kernel():
    properties = torch.cuda.get_device_properties("cuda:1")
    assert torch.cuda.get_device_capability(1) == (properties.major, properties.minor) == (0, 0)
    assert torch.cuda.get_arch_list() == []
    assert vars(torch.tenon.get_device_properties(1)).items() <= vars(properties).items()
    with pytest.raises(RuntimeError, match="There is no device tenon:9"):
        torch.cuda.get_device_capability(9)
