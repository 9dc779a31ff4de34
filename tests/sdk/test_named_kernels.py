"""Named kernels. A process has one driver, so each set of cases runs in one of its own."""

import re
import shutil
import sys

import pytest

from tests.portable.opencl import OPENCL, needs_pocl
from tests.sdk.vendor import (
    FROZEN,
    HERE,
    ROOT,
    SDK,
    SIM,
    compile_driver,
    conformance,
    run,
    tenon,
    verdicts,
)
from tests.support import once, run_python

pytestmark = once

PAGE = (ROOT / "docs/named-kernels.md").read_text()

UNUSABLE = {
    "aten::no_such_operator": "this torch has no operator",
    "aten::sinh.out": "`input` does not fit",
    "aten::hypot.out": "lacks the argument `other`",
    "aten::copy_": "only Tenon can serve",
    "aten::sort": "lacks an argument for a result",
    "aten::unique_dim": "torch cannot tell the sizes of its results",
    "allocates": "must write its results to arguments",
    "malformed": "expected )",
}


def assert_unused(reasons, errors):
    warnings = dict(re.findall(r"driver's kernel `([\w:.]+)\(.*` is not used: (.*)", errors))
    assert warnings.keys() == reasons.keys()
    for name, text in warnings.items():
        assert reasons[name] in text
    assert "Overriding" not in errors


def test_named_kernels(altered_driver):
    cases = ["-m", "pytest", "-q", "--capture=sys", HERE / "named_kernel_cases.py"]
    done = run(sys.executable, *cases, TENON_DRIVER=str(altered_driver), ALTERATION="probes")
    assert_unused(UNUSABLE, done.stderr)


def test_a_released_drivers_kernels_whose_sizes_depend_on_the_data(tmp_path):
    sources = [HERE / "counted_kernels.c", f'-DSIM_PATH="{SIM}"', "-ldl"]
    driver = compile_driver(tmp_path / "lib.so", *sources, include=FROZEN[0])
    cases = ["-m", "pytest", "-q", "--capture=sys", HERE / "counted_kernel_cases.py"]
    done = run(sys.executable, *cases, TENON_DRIVER=str(driver), TENON_SIM_ABI_MINOR="0")
    assert_unused({"library::negate": "define TENON_ABI_MINOR as 1"}, done.stderr)
    assert "passed over" not in done.stdout + done.stderr


UNUSABLE_OPERATORS = {
    "early::misfit": "its argument `x` does not fit the installed early::misfit(Tensor input)",
    "number": "must return either new tensors",
    "view": "must return either new tensors",
    "shapeless": "needs a function of shapes",
    "idle": "it has no function",
}
WITH_A_LIBRARY_FIRST = """
    import sys, pytest, torch

    early = torch.library.Library("early", "DEF")
    for name, argument in [("twice", "x"), ("native", "x"), ("misfit", "input")]:
        early.define(f"{name}(Tensor {argument}) -> Tensor")
        early.impl(name, torch.neg, "CPU")
    early.impl("native", torch.neg, "PrivateUse1")
    torch.library.register_fake("early::twice", torch.empty_like)
    import torch_tenon

    sys.exit(pytest.main(["-q", "--capture=sys", "--tb=short", "-m", %r, %r]))
"""


@pytest.mark.parametrize(
    ("inner", "marks"),
    [
        pytest.param(SIM, "not sweep", id="sim"),
        pytest.param(SIM, "sweep", id="sim-sweep", marks=pytest.mark.sweep),
        pytest.param(SIM.with_name("libtenon_host.so"), "", id="host", marks=pytest.mark.sweep),
        pytest.param(OPENCL, "", id="opencl", marks=[pytest.mark.sweep, needs_pocl]),
    ],
)
@pytest.mark.timeout(900)
def test_the_operators_extension(inner, marks, tmp_path):
    flags = ["-DTENON_ABI_MINOR=1", "-ldl"]
    done = run_python(
        WITH_A_LIBRARY_FIRST % (marks, str(HERE / "operator_cases.py")),
        timeout=880,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
        TENON_DRIVER=str(compile_driver(tmp_path / "lib.so", HERE / "operator_driver.c", *flags)),
        INNER=str(inner),
        TENON_DEVICE_COUNT="2",
        TENON_OPENCL_BLAS="0",
        TENON_SIM_ABI_MINOR="1",
        TENON_SIM_SLOW_PRIORITY_MS="3000",
    )
    assert_unused(UNUSABLE_OPERATORS, done.stderr)


def blocks(language):
    found = re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.S | re.M)
    assert found
    return found


@pytest.mark.parametrize(
    ("language", "files"), [("c", ["kernels.c", "operators.c"]), ("python", ["operators.py"])]
)
def test_the_page_quotes_the_examples(language, files):
    text = "".join((ROOT / "sdk/examples" / name).read_text() for name in files)
    for block in blocks(language):
        assert block in text


USE_THE_EXAMPLES = """
    import runpy, torch, torch_tenon

    runpy.run_path(%r)
    ops = torch.ops.mychip
    x = torch.tensor([[2.0, -1.0], [0.5, 3.0]], device="tenon", requires_grad=True)
    values, positions = ops.above(ops.cube(x) + ops.square(x), 1.0)
    values.sum().backward()
    assert (values.tolist(), positions.tolist()) == ([12, 36], [0, 3])
    assert x.grad.tolist() == [[16, 0], [0, 33]]

    library = torch.library.Library("torchvision", "DEF")
    library.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [9, 9, 11, 11]], device="tenon")
    scores = torch.tensor([0.5, 0.7, 0.9], device="tenon")
    assert torch.ops.torchvision.nms(boxes, scores, 0.7).tolist() == [2, 1]
    assert torch.ops.torchvision.nms(boxes, scores, 0.8).tolist() == [2, 1, 0]

    x, empty = x.detach(), torch.empty(0, device="tenon")
    assert ops.above(empty, 0.0)[0].numel() == ops.above(x, 9.0)[0].numel() == 0
    assert torch.ops.torchvision.nms(boxes[:0], empty, 0.5).tolist() == []
    assert (x @ x).tolist() == [[3.5, -5], [2.5, 8.5]]
    assert torch.nn.functional.leaky_relu(x, 0.5).tolist() == [[2, -0.5], [0.5, 3]]
    ops.axpy_(x[0], x[1], 2.0)
    ops.axpy_(empty, empty)
    assert x[1].tolist() == [4.5, 1]
    routes = {row.op: row.route for row in torch.tenon.op_stats()}
    assert routes["aten::mm.out"] == routes["aten::leaky_relu"] == "driver", routes
"""


@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")
def test_the_examples_run_on_a_new_driver_that_gives_no_addresses(tmp_path):
    tenon("sdk", "new", "mychip", cwd=tmp_path)
    project = tmp_path / "mychip"
    for name in ("kernels.c", "operators.c"):
        shutil.copyfile(SDK / "examples" / name, project / name)
    (changes,) = blocks("diff")
    edits = [
        *re.findall(r"^-(.*\n)((?:\+.*\n)+)", changes, re.M),
        ("SHARED mychip.c", "SHARED mychip.c kernels.c"),
        ("const TenonCore* core;", "const TenonCore* core; extern const TenonKernels kernels;"),
        (".kernels = NULL", ".kernels = &kernels"),
        (".bytes = bytes};", ".bytes = bytes}; *address = NULL;"),
    ]
    for old, new in edits:
        files = [project / "mychip.c", project / "CMakeLists.txt"]
        (path,) = [path for path in files if old in path.read_text()]
        path.write_text(path.read_text().replace(old, re.sub(r"(?m)^\+", "", new)))
    run("cmake", "-B", "build", "-DCMAKE_C_FLAGS=-Werror", cwd=project)
    run("cmake", "--build", "build", cwd=project)
    driver = project / "build/libtenon_mychip.so"
    only = ["--only=driver.*", "--only=operators.*", "--only=kernel.matmul.small"]
    found = verdicts(conformance(*only, driver).stdout)
    served = [
        "kernel.matmul.small",
        "operators.table",
        "operators.shapes",
        "operators.unknown_sizes",
    ]
    assert [found[name] for name in served] == ["passed"] * len(served)
    run_python(USE_THE_EXAMPLES % str(SDK / "examples/operators.py"), TENON_DRIVER=str(driver))
