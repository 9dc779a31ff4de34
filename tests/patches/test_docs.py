"""docs/patches.md follows the table. To regenerate it, run this file with UPDATE_DOCS=1."""

import pytest

from tests.docs import assert_current, blocks
from tests.support import once, run_python
from torch_tenon.patches._patch import Patch
from torch_tenon.patches._table import SECTIONS

PAGE = "patches.md"


def table_of(rows):
    cells = [["Patch", "Why", "Checked with"], ["---"] * 3]
    for row in rows:
        since = "" if row.since == Patch.since else f" It applies from torch {row.since}."
        cells.append([f"`{row.name}`", row.reason + since, row.checked_with or ""])
    columns = 3 if any(row.checked_with for row in rows) else 2
    return "\n".join(f"| {' | '.join(line[:columns])} |" for line in cells)


@pytest.mark.parametrize("section", SECTIONS)
def test_the_page_lists_every_patch(section):
    assert_current(PAGE, section, table_of(SECTIONS[section]))


@once
def test_the_example_runs():
    done = run_python(blocks(PAGE, "python")[0])
    assert "('gather', 'applied')" in done.stdout
    assert done.stderr == ""
