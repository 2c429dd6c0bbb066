"""A device's results beside the CPU's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from npuasync._compile import Model, open_model, open_model_sync
from npuasync._loops.bridge import current_bridge
from npuasync._options import Settings, Shapes, Vendor
from npuasync._placement import Node, Placement, placement_from_core
from npuasync._text import as_text, table

if TYPE_CHECKING:
    from npuasync._core import _Report


@dataclass(frozen=True, slots=True)
class Comparison:
    """One output on the device against the same on the CPU.

    Attributes:
        error: The RMS of the differences over that of the CPU's values, counted as at least 0.05.
            For indices and truth values, the share that differs. Infinite for a NaN or overflow.
        largest_difference: Between two elements, after dequantizing.
    """

    error: float
    tolerance: float
    largest_difference: float
    ok: bool


@dataclass(frozen=True, slots=True)
class Report:
    """`first_divergence` is the first node whose result is off, if an output is."""

    placement: Placement
    precision: str
    outputs: Mapping[str, Comparison]
    first_divergence: Node | None

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs.values())

    def __str__(self) -> str:
        rows = [("output", "error", "tolerance", "largest difference", "")]
        for name, it in self.outputs.items():
            figures = f"{it.error:.3%}", f"{it.tolerance:.0%}", f"{it.largest_difference:.4g}"
            rows.append((name, *figures, "ok" if it.ok else "WRONG"))
        lines = [str(self.placement), f"precision: {self.precision}", table(rows)]
        if node := self.first_divergence:
            lines.append(as_text(f"first node that diverges: {node.name} ({node.op})"))
        return "\n".join(lines)


async def verify(
    model: Model,
    inputs: object = None,
    *,
    device: str,
    shapes: Shapes | None = None,
    graph: str | None = None,
    options: Vendor | None = None,
) -> Report:
    """Runs a model on `device` and on the CPU, and compares each output.

    Without `inputs`, they are generated at the first of `shapes`. It uses no cache. When
    cancelled it raises at once, and the comparison ends in the background.
    """
    settings = Settings(device=device, fallback=True, shapes=shapes, graph=graph, options=options)
    bridge = current_bridge()
    draft = await open_model(model, settings)
    return _report(await bridge.perform(draft.verify, inputs))


def verify_sync(
    model: Model,
    inputs: object = None,
    *,
    device: str,
    shapes: Shapes | None = None,
    graph: str | None = None,
    options: Vendor | None = None,
) -> Report:
    """`verify` for plain threads."""
    settings = Settings(device=device, fallback=True, shapes=shapes, graph=graph, options=options)
    return _report(open_model_sync(model, settings).verify(inputs).join())


def _report(report: _Report) -> Report:
    placement, precision, outputs, first = report
    comparisons = {output[0]: Comparison(*output[1:]) for output in outputs}
    return Report(placement_from_core(placement), precision, comparisons, first and Node(*first))
