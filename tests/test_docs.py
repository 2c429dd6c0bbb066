"""The examples run as they are written, and the stubs match the extension."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import npuasync

from support.checks import output_of, python

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
LAST_LINES = {"README.md": r"\(1, 10\)", "api.md": r"\[np.int64.*\]", "npu.md": "hit"}


@pytest.mark.parametrize(
    ("page", "source"),
    [pytest.param(page, source, id=page) for page, found in EXAMPLES.items() for source in found],
)
def test_an_example_of_the_manual(page, source, mlp_bytes, tmp_path, emulator):
    (tmp_path / "model.onnx").write_bytes(mlp_bytes)
    done = python(source, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(f"^{LAST_LINES[page]}$", done.stdout, re.MULTILINE)


def test_the_demo_reads_most_digits():
    right, total = re.search(
        r"(\d+) of (\d+)", output_of((ROOT / "examples/digits.py").read_text())
    ).groups()
    assert int(right) > 0.9 * int(total)


def test_the_manual_names_everything_public():
    manual = (ROOT / "docs/api.md").read_text()
    members = [*vars(npuasync.Session), *vars(npuasync.Future), *npuasync.__all__]
    assert [name for name in members if name[0] != "_" and name not in manual] == []


def test_the_stubs_match_the_extension(tmp_path):
    command = [sys.executable, "-m", "mypy.stubtest", "npuasync._core"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert done.returncode == 0, done.stdout
