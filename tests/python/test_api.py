import difflib
import sys

from tests.python.api_schema import HEADER, SCHEMA, current_schema, public_modules
from torch_tenon.patches._table import TABLE


def test_the_public_api_is_as_recorded():
    recorded = SCHEMA.read_text().splitlines()
    changes = difflib.unified_diff(recorded, current_schema(), "recorded", "now", n=0, lineterm="")
    report = "\n".join(changes)
    assert not report, f"{HEADER}\n{report}"


def test_no_override_is_public():
    replacements = [target.replacement for patch in TABLE for target in patch.targets]
    replacements = [getattr(each, "func", each) for each in replacements]
    names = {replacement.__qualname__.partition(".")[0] for replacement in replacements}
    assert all(name.startswith("_") for name in names)
    private = [vars(sys.modules[each.__module__]).get(n) for each in replacements for n in names]
    private = {id(each) for each in [*replacements, *private] if each is not None}
    for module in public_modules().values():
        for name in getattr(module, "__all__", ()):
            assert not name.startswith("_") or name == "__version__"
            assert id(getattr(module, name)) not in private, f"{module.__name__}.{name}"
