"""Our part of the key of Inductor's cache changes with the code that a region can run, and with nothing else."""

import shutil

import pytest
from commands import ROOT

from tpcompile.compat.inductor import digest_of


@pytest.mark.parametrize(
    ("file", "old", "new", "changes"),
    [
        ("ops/counting.py", "Return a lower bound", "Give a\n    lower bound", False),
        ("ops/counting.py", "How many rows", "The number of rows", False),
        ("ops/counting.py", "# if it waits", "# when it waits", False),
        ("ops/counting.py", "count(False)", "count(True)", True),
        ("passes/joint/overlap.py", '".addmm"', '".addbmm"', True),
        ("distributed/layout.py", "name = repr(value)", "name = str(value)", True),
    ],
)
def test_only_code_counts(tmp_path, file, old, new, changes):
    (path := tmp_path / file).parent.mkdir(parents=True)
    shutil.copy(ROOT / "tpcompile" / file, path)
    before, text = digest_of(tmp_path), path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")
    assert (digest_of(tmp_path) != before) == changes
