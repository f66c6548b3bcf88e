"""Counts registers, spills and waits for memory in AdamW's machine code. It needs no GPU.

    python benchmarks/machine_code.py [--architecture 80] [--ptxas PROGRAM]

NVRTC must be on LD_LIBRARY_PATH, and NVIDIA's nvdisasm on PATH. A turn of a loop waits once for
all loads that are under way together, and once more for any that it starts only after a wait.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import mindspore as ms
import numpy as np

import ms_optim
from ms_optim import devices
from ms_optim.backends.fused import nvrtc
from ms_optim.backends.fused.backend import source_of
from ms_optim.backends.fused.emit import Code

CASES = {
    "float32": (ms.float32, {}),
    "clipped": (ms.float32, {"clip_norm": 1.0}),
    "bfloat16 state": (ms.float32, {"state_dtype": "bfloat16"}),
    "int8 state": (ms.float32, {"state_dtype": "int8"}),
    "float16 weights": (ms.float16, {}),
    "float16 weights, int8 state": (ms.float16, {"state_dtype": "int8"}),
}
# A label, the text, and the upper of the two words that encode it.
_INSTRUCTION = re.compile(
    r"(?:^(\.L\w+):\s+)?/\*[0-9a-f]{4,}\*/\s+(.*?);\s*/\* 0x\w+ \*/\s*/\* (0x\w+) \*/", re.M
)


@dataclass(frozen=True)
class Instruction:
    label: str
    text: str
    upper_word: int

    @property
    def is_load(self) -> bool:
        return bool(re.search(r"\bLD[GL]?\b", self.text))

    # Since Volta, a slow instruction names one of six scoreboards, and its readers wait for that.
    @property
    def scoreboard(self) -> int:
        return self.upper_word >> 46 & 7

    @property
    def awaited(self) -> list[int]:
        return [board for board in range(6) if self.upper_word >> 52 + board & 1]


@dataclass(frozen=True)
class Pass:
    registers: int
    spilled_bytes: int
    waits: int  # In a whole turn, over elements that are aligned.
    instructions: int  # Of that turn.


def waits_in(turn: list[Instruction]) -> int:
    """How many round trips to memory follow each other, if no branch skips a load."""
    now, arrival = 0, dict[int, int]()
    for each in turn:
        now = max([now, *(arrival.get(board, 0) for board in each.awaited)])
        if each.is_load:
            arrival[each.scoreboard] = now + 1
    return max([now, *arrival.values()])


def loops_in(listing: str) -> list[list[Instruction]]:
    """The loops that move 128 bits at a time, which are those over elements."""
    # What follows the last exit is subroutines and rare cases, whose way back is no loop.
    found = _INSTRUCTION.findall(listing[: listing.rindex("EXIT")])
    code = [Instruction(label, text, int(word, 16)) for label, text, word in found]
    starts, loops = {}, {}
    for place, each in enumerate(code):
        starts[each.label] = place
        target = re.search(r"\bBRA\b.*\((\.L\w+)\)", each.text)
        if target and target[1] in starts:
            loops[target[1]] = code[starts[target[1]] : place + 1]
    return [loop for loop in loops.values() if any(i.is_load and ".128" in i.text for i in loop)]


def assembled(source: str, architecture: int, ptxas: str | None) -> tuple[str, str]:
    """The machine code's listing, and the assembler's log."""
    with tempfile.TemporaryDirectory() as folder:
        ptx, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        target = f"-arch=sm_{architecture}"
        if ptxas:
            nvrtc.for_card(architecture, (99, 0)).build(source, ptx)
            log = _run(ptxas, "-v", "--fmad=false", target, ptx, "-o", cubin)
        else:
            code, log = nvrtc.translate(source, target, "--ptxas-options=-v", form="CUBIN")
            if code is None:
                raise RuntimeError(log)
            cubin.write_bytes(code)
        return _run("nvdisasm", "-c", "-hex", cubin), log


def _run(*command: str | Path) -> str:
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def passes_of(case: str, architecture: int = 80, ptxas: str | None = None) -> list[Pass]:
    dtype, options = CASES[case]
    weight = ms.Parameter(ms.Tensor(np.zeros(1 << 16), dtype), name="weight")
    program = ms_optim.AdamW([weight], backend="fused", **options)._engine.program
    listing, log = assembled(source_of(Code(program), devices.GPU), architecture, ptxas)
    kernels = dict(re.findall(r"^\.text\.(PASS_\d+):(.*?)(?=^//-|\Z)", listing, re.M | re.S))
    passes = []
    for name in sorted(kernels, key=lambda name: int(name.removeprefix("PASS_"))):
        used = re.search(rf"for {name}\n.*?(\d+) bytes spill stores.*?Used (\d+)", log, re.S)
        # The loop with the most loads takes what is left: a tensor's end, or one that is unaligned.
        loops = sorted(loops_in(kernels[name]), key=lambda loop: sum(i.is_load for i in loop))
        whole = loops[:-1] or loops
        waits, length = max(map(waits_in, whole)), max(map(len, whole))
        passes.append(Pass(int(used[2]), int(used[1]), waits, length))
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--architecture", type=int, default=80, help="70 or more")
    parser.add_argument("--ptxas", help="assembles the PTX in NVRTC's place; 11.1 needs it")
    arguments = parser.parse_args()
    print("| AdamW | Registers | Spilled bytes | Waits in a turn | Instructions in a turn |")
    print("|---|---|---|---|---|")
    for case in CASES:
        passes = passes_of(case, arguments.architecture, arguments.ptxas)
        columns = zip(*(vars(each).values() for each in passes))
        print(f"| {case} | {' | '.join(', '.join(map(str, each)) for each in columns)} |")


if __name__ == "__main__":
    main()
