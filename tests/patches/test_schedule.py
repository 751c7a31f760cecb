"""Every patch is applied, and is either cited as torch_npu's or listed as ours."""

import ast
import re
import sys
from pathlib import Path

from npusim import patches
from npusim.patches import schedule
from npusim.patches.after_import import after_import

FOLDER = Path(patches.__file__).parent
DOCS = Path(__file__).parents[2] / "docs"


def files(kind):
    return sorted(path for path in (FOLDER / kind).glob("*.py") if path.stem != "__init__")


def test_each_mirrored_patch_cites_torch_npu():
    for path in files("mirrored"):
        about = ast.get_docstring(ast.parse(path.read_text()))
        # op-plugin is built into torch_npu's wheel.
        assert "Source: Ascend/pytorch:" in about or "Source: Ascend/op-plugin:" in about, path


def test_the_manual_lists_exactly_our_own_patches():
    manual = (DOCS / "patches.md").read_text() + (DOCS / "differences.md").read_text()
    listed = set(re.findall(r"`own/([a-z_]+)\.py`", manual))
    assert listed == {path.stem for path in files("own")}


def test_each_patch_is_scheduled_once():
    scheduled = " ".join(schedule.PATCHES.values()).split()
    present = [f"{kind}.{path.stem}" for kind in ("mirrored", "own") for path in files(kind)]
    # Importing a module of torch_npu's applies these, as on the hardware.
    on_request = ("mirrored.transfer", "mirrored.testing", "mirrored.context_parallel")
    assert sorted(scheduled) == [name for name in present if not name.startswith(on_request)]


def test_a_hook_waits_for_its_module(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    after_import("late_module", lambda module: seen.append(module.value))
    assert seen == []
    __import__("late_module")
    after_import("late_module", lambda module: seen.append(module.value + 1))
    del sys.modules["late_module"]
    assert seen == [1, 2]
