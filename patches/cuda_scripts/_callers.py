"""Who is asking. Code that knows only CUDA gets CUDA's answers, and the rest gets the truth."""

import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

# These know the tenon device. Told that CUDA is there, they would reach for its kernels.
CORE = frozenset({"torch", "torch_tenon"})
_LIGHTNING = {"lightning", "lightning_fabric", "pytorch_lightning"}
AWARE = CORE | _LIGHTNING | {"accelerate", "deepspeed", "torchtitan", "transformers"}
# These choose devices for PyTorch's tests, and must hear what the tests hear.
_TEST_HELPERS = "torch.testing._internal."

_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen ")
# Scripts compare what DeepSpeed's accelerator says with what their tensors say.
_ACCELERATOR = "torch_tenon.patches._deepspeed._accelerator"
REPLACEMENTS = tuple(
    f"torch_tenon.patches.{name}" for name in ("_cuda_scripts", "_installation", "_substitutes")
)

# Dynamo's variables ask for the code that is being traced, but for a few that ask for themselves.
_TRACERS = "torch._dynamo.variables."
_SELF_SERVING = tuple(_TRACERS + name for name in ("builder", "ctx_manager", "streams", "torch"))
_POLYFILLS = "torch._dynamo.polyfills"


def _is_go_between(package: str, frame: FrameType) -> bool:
    """Whether it asks for its own caller, as `logging`, `copy` and Inductor's templates do."""
    if package in sys.stdlib_module_names:
        # A script's own module may have such a name too.
        return frame.f_code.co_filename.startswith(_STANDARD_LIBRARY)
    return package in ("jinja2", "optree", "sympy") or "__jinja_template__" in frame.f_globals


def _traced_frames() -> Iterator[Any]:
    """Dynamo's translators, innermost first. They have a frame's `f_globals` and `f_code`."""
    root = getattr(sys.modules["torch._dynamo.symbolic_convert"].tls, "current_tx", None)
    translator = root and root.output.current_tx
    while translator is not None:
        if not translator.f_globals.get("__name__", "").startswith(_POLYFILLS):
            yield translator
        translator = getattr(translator, "parent", None)


def caller(
    frame: FrameType | None,
    passing: tuple[str, ...] = (),
    self_serving: tuple[str, ...] = _SELF_SERVING,
) -> tuple[str, Any]:
    """The module and frame of the asker, from `frame` up, leaving out the modules of `passing`."""
    passing += (_ACCELERATOR,)
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if not module.startswith(passing) and not _is_go_between(module.partition(".")[0], frame):
            if module.startswith(_TRACERS) and module not in self_serving:
                for traced in _traced_frames():
                    if not (name := traced.f_globals.get("__name__", "")).startswith(passing):
                        return name, traced
            return module, frame
        frame = frame.f_back
    return "", None


def run_when_traced(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@run_when_traced
def calling_module() -> str:
    """The name of the module that called a replacement."""
    return caller(sys._getframe(1), REPLACEMENTS, ())[0]


def is_script(module: str, aware: frozenset[str] = AWARE) -> bool:
    return module.partition(".")[0] not in aware or module.startswith(_TEST_HELPERS)


def script_is_calling(aware: frozenset[str] = AWARE) -> bool:
    """Whether the caller of a replacement is code that knows only CUDA."""
    return is_script(calling_module(), aware)
