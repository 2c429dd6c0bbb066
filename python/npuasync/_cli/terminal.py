"""What commands show of themselves."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from npuasync._text import as_text

_BRIEF_SECONDS = 0.5


def say(line: str) -> None:
    print(as_text(line))


def print_json(report: object) -> None:
    import json

    print(json.dumps(_finite(report), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def progress(title: str, steps: int | None = None) -> Iterator[Callable[[str], None]]:
    """On a terminal alone. The function that it gives begins the next step."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    # Imported late, as it takes longer than a small model does.
    from rich import progress as bars
    from rich.console import Console

    text = bars.TextColumn("{task.description}", markup=False)
    columns = bars.SpinnerColumn(), text, bars.BarColumn(), bars.TimeElapsedColumn()
    console = Console(stderr=True)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as shown:
        task = shown.add_task(as_text(title), total=steps, completed=-1)
        yield lambda step: shown.update(task, advance=1, description=as_text(step))


@contextlib.contextmanager
def spinner(title: str) -> Iterator[None]:
    """`progress`, once the work has proved not to be brief."""
    with contextlib.ExitStack() as shown:
        timer = threading.Timer(_BRIEF_SECONDS, shown.enter_context, [progress(title)])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
