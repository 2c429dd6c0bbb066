"""Where a model's nodes run."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, final

from npuasync._text import as_text, table

if TYPE_CHECKING:
    from npuasync._core import _Placement

_OPERATORS_SHOWN = 6
_NAMES_SHOWN = 3


@dataclass(frozen=True, slots=True)
class Node:
    """A node of the model. One on the CPU has the `reason` why."""

    name: str
    op: str
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Partition:
    device: str
    nodes: tuple[Node, ...]


@final
class Placement(tuple[Partition, ...]):
    """The partitions in run order. `check` tells how the device compared with the CPU."""

    check: str | None

    def __new__(cls, partitions: Iterable[Partition] = (), check: str | None = None) -> Self:
        placement = super().__new__(cls, partitions)
        placement.check = check
        return placement

    def __str__(self) -> str:
        if not self:
            return "nothing is placed: no shape is compiled yet, or the outputs are constants"
        rows = [("#", "device", "nodes", "operators")]
        rows += [
            (str(number), partition.device, str(len(partition.nodes)), _operators(partition))
            for number, partition in enumerate(self, 1)
        ]
        by_reason: dict[str, list[str]] = {}
        for node in (node for partition in self for node in partition.nodes):
            if node.reason is not None:
                by_reason.setdefault(node.reason, []).append(f"{node.name} ({node.op})")
        notes = [f"check: {self.check}"] if self.check else []
        for reason, names in by_reason.items():
            notes.append(f"on the CPU: {_first(names, _NAMES_SHOWN)}")
            notes += [f"  {line}" for line in reason.split("\n")]
        return "\n".join([table(rows), *map(as_text, notes)])


def placement_from_core(placement: _Placement) -> Placement:
    partitions, check = placement
    return Placement(
        (Partition(device, tuple(Node(*node) for node in nodes)) for device, nodes in partitions),
        check,
    )


def _operators(partition: Partition) -> str:
    counts = Counter(node.op for node in partition.nodes).most_common()
    return _first([f"{op} {count}" for op, count in counts], _OPERATORS_SHOWN)


def _first(items: list[str], count: int) -> str:
    rest = f" and {len(items) - count} more" if len(items) > count else ""
    return ", ".join(items[:count]) + rest
