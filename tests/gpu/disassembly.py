"""Finds a race that some versions of Triton compile for Hopper (triton-lang/triton issue 9433).

A `wgmma` (HGMMA in the disassembly) runs on after it is issued, and may read its left operand from four
registers until a wait has seen its group finish. Nothing may write to them meanwhile.
"""

import re

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(\S+) ?([^;]*);")
# The registers that an instruction writes, where that is more than one.
WIDTHS = {r"\.128|^LDSM.*\.4": 4, r"\.64|\.WIDE|^LDSM.*\.2|^CS2R$|^D(ADD|MUL|FMA)": 2}
MOST_GROUPS = 8  # no wait leaves more in flight


def registers(operand, count):
    named = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return frozenset(range(int(named[1]), int(named[1]) + count) if named else ())


def written(opcode, operands):
    if opcode.startswith(("SHFL", "LOP3", "ATOM")) and operands[0].startswith("P"):
        operands = operands[1:]
    return registers(operands[0], next((n for form, n in WIDTHS.items() if re.search(form, opcode)), 1))


def register_races(sass):
    """The instructions that, on some path, overwrite an operand in flight."""
    program = [
        (int(address, 16), bool(predicate), opcode, operands.strip().split(", "))
        for address, predicate, opcode, operands in INSTRUCTION.findall(sass)
    ]
    index_of = {address: index for index, (address, *_) in enumerate(program)}
    # A state is an instruction, and the registers of each group in flight. The last group is still open.
    races, seen, waiting = set(), set(), [(0, (frozenset(),))]
    while waiting:
        index, groups = state = waiting.pop()
        if state in seen or index == len(program):
            continue
        seen.add(state)
        address, conditional, opcode, operands = program[index]
        if "GMMA" in opcode:
            groups = (*groups[:-1], groups[-1] | registers(operands[1], 4))
            if operands[-1] == "gsb0":
                groups = (*groups, frozenset())
            if len(groups) > MOST_GROUPS + 2:
                groups = (groups[0] | groups[1], *groups[2:])
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[1], 16) :]
        elif written(opcode, operands) & frozenset().union(*groups):
            races.add(f"{address:#x} {opcode} {operands[0]}")
        if opcode.startswith("BRA"):
            waiting.append((index_of[int(operands[-1], 16)], groups))
            conditional |= len(operands) > 1
        if conditional or not opcode.startswith(("BRA", "EXIT")):
            waiting.append((index + 1, groups))
    return sorted(races)
