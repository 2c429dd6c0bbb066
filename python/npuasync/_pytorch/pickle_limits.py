"""A few bytes of pickle can stand for a value that takes any memory, time or stack to build."""

import pickletools
from dataclasses import dataclass

_MOST_DEPTH = 64
_MOST_VALUES = 1 << 22
_FILLS = ("APPEND", "SETITEM", "ADDITEMS", "BUILD")


@dataclass(slots=True)
class _Item:
    depth: int = 0
    values: int = 1
    is_reused: bool = False


def check_pickle(data: bytes) -> None:
    """Follows its stack with only the depth and the count of values of each item."""
    stack: list[_Item] = []
    marks: list[int] = []
    memo: dict[object, _Item] = {}
    total = 0
    for opcode, argument, position in pickletools.genops(data):
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name.endswith(("PUT", "MEMOIZE")):
            # The unpickler makes room for every slot up to this one.
            if (argument or 0) > (position or 0):
                raise ValueError("its pickle skips slots of its memo")
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode.name.endswith(("GET", "DUP")):
            item = stack[-1] if opcode.name == "DUP" else memo[argument]
            item.is_reused = True
            total += item.values
            stack.append(item)
        else:
            taken = opcode.stack_before
            if pickletools.markobject in taken:
                start = marks.pop() - taken.index(pickletools.markobject)
            else:
                start = len(stack) - len(taken)
            parts = stack[start:]
            item = parts.pop(0) if opcode.name.startswith(_FILLS) else _Item()
            # The earlier uses were counted at the size that it had then.
            if item.is_reused:
                raise ValueError("its pickle changes a value after using it")
            item.depth = max([item.depth, *(part.depth + 1 for part in parts)])
            item.values += sum(part.values for part in parts)
            total += 1
            if item.depth > _MOST_DEPTH:
                raise ValueError(f"its pickle nests over {_MOST_DEPTH} deep")
            stack[start:] = [item] * len(opcode.stack_after)
        if total > _MOST_VALUES:
            raise ValueError("its pickle has too many values")
