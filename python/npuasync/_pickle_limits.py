"""A few bytes of pickle can stand for a value that takes any memory, time or stack to build."""

import pickletools

_MOST_DEPTH = 64
_MOST_VALUES = 1 << 22


def check_pickle(data: bytes) -> None:
    """Follows its stack with only the depth and the count of values of each item."""
    stack: list[tuple[int, int]] = []
    marks: list[int] = []
    memo: dict[object, tuple[int, int]] = {}
    for opcode, argument, position in pickletools.genops(data):
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name.endswith(("PUT", "MEMOIZE")):
            # The unpickler makes room for every slot up to this one.
            if (argument or 0) > (position or 0):
                raise ValueError("its pickle skips slots of its memo")
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode.name.endswith("GET"):
            stack.append(memo[argument])
        else:
            taken = opcode.stack_before
            if pickletools.markobject in taken:
                start = marks.pop() - taken.index(pickletools.markobject)
            else:
                start = len(stack) - len(taken)
            fills = opcode.name.startswith(("APPEND", "SETITEM", "ADDITEMS"))
            depths = [it[0] + 1 for it in stack[start:]] or [0]
            # A container that is filled does not come to hold itself.
            depths[0] -= fills
            depth = max(depths)
            values = 1 + sum(it[1] for it in stack[start:])
            if depth > _MOST_DEPTH or values > _MOST_VALUES:
                raise ValueError(f"its pickle nests over {_MOST_DEPTH} deep or has too many values")
            stack[start:] = [(depth, values)] * len(opcode.stack_after)
