"""The examples run as they are written, and the stubs match the extension."""

import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import npuasync

from support import operator_table, oracles
from support.checks import minilm_path, python

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
LAST_LINES = {
    "README.md": r"\(1, 10\)",
    "api.md": r"\[np.int64.*\]",
    "batching.md": r"\[1, (3, 100|1, 1)\]",
    "from-onnx-runtime.md": r"\(1, 10\)",
    "memory.md": r"\(1, 10\) 0",
    "npu.md": "hit",
    "serving.md": "10",
    "tools.md": r"\['copy', 'queue', 'run', .*'execute'.*\]",
}
USES = {"serving.md": "import asyncio; print(len(asyncio.run(score())[0]))"}


def test_every_page_with_examples_is_run():
    """Those of `ray.md` run on a cluster."""
    assert {page for page, found in EXAMPLES.items() if found} == {*LAST_LINES, "ray.md"}


@pytest.mark.parametrize(
    ("page", "source"),
    [pytest.param(page, source, id=page) for page in LAST_LINES for source in EXAMPLES[page]],
)
def test_an_example_of_the_manual(page, source, mlp_bytes, tmp_path, emulator):
    (tmp_path / "model.onnx").write_bytes(mlp_bytes)
    done = python(source + USES.get(page, ""), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(f"^{LAST_LINES[page]}$", done.stdout, re.MULTILINE)


def example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(("name", "share"), [("digits.py", 0.9), ("frames.py", 0.8)])
def test_an_example_reads_most_digits(name, share):
    right, total = re.search(r"(\d+) of (\d+)", example(name)).groups()
    assert int(right) > share * int(total)


def test_the_demo_saves_the_model_that_the_readme_runs(tmp_path):
    example("digits.py", tmp_path / "model.onnx")
    assert python(EXAMPLES["README.md"][0], cwd=tmp_path).stdout.endswith("(1, 10)\n")


def test_every_link_and_source_path_in_the_manual_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
            text = (page.parent / file if file else page).read_text().lower()
            titles = [re.sub(r"[^\w -]", "", it) for it in re.findall("^#+ (.*)", text, re.M)]
            assert not anchor or anchor in [it.replace(" ", "-") for it in titles], page.name
        for path in re.findall(r"`(\w+/[\w/]+\.(?:rs|py))`", page.read_text()):
            assert (ROOT / path).exists() or (ROOT / "rust/src" / path).exists(), page.name


def test_frames_from_another_process_are_not_copied():
    assert example("shared_frames.py") == "30 of 30 frames arrived, with 0 bytes copied\n"


def test_the_search_finds_documents_by_meaning():
    found = example("search.py", minilm_path(), oracles.minilm_file("tokenizer.json"))
    assert re.match("how do I make bread: Knead.*\n.*puncture: A flat.*\n.*planet: Jupiter", found)


def test_the_manual_names_everything_public():
    manual = "".join(
        (ROOT / f"docs/{page}.md").read_text() for page in ("api", "batching", "memory")
    )
    members = [
        *vars(npuasync.Session),
        *vars(npuasync.Future),
        *vars(npuasync.Stream),
        *dir(npuasync.Buffer),
        *npuasync.__all__,
    ]
    assert [name for name in members if name[0] != "_" and name not in manual] == []


def test_every_public_annotation_can_be_evaluated():
    """`inspect.signature` does so, and a class's own names hide those of its module."""
    public = [getattr(npuasync, name) for name in npuasync.__all__]
    members = [member for it in public if isinstance(it, type) for member in vars(it).values()]
    members = [getattr(member, "fget", member) for member in members]
    functions = [it for it in public + members if inspect.isfunction(it)]
    written = [it for it in functions if it.__code__.co_filename.startswith(npuasync.__path__[0])]
    assert npuasync.Session.run in written
    assert {it.__name__ for it in written if not typing.get_type_hints(it)} <= {"__annotate__"}


def test_the_operator_table_is_current(emulator, sim, nnrt_sim):
    assert operator_table.PAGE.read_text() == operator_table.page(), "run `make operators`"


def test_the_stubs_match_the_extension(tmp_path):
    command = [sys.executable, "-m", "mypy.stubtest", "npuasync._core"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert done.returncode == 0, done.stdout
