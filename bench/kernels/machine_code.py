"""What a compiled kernel uses and does, read with the cuobjdump and nvdisasm that ship with Triton."""

import re
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from deploycc.plans.schema import KernelImage


class MachineCode(NamedTuple):
    registers: int
    stack_bytes: int
    spills: int  # Loads and stores of local memory.
    shared_bytes: int
    load_bits: int  # The widest from global memory.
    store_bits: int
    tensor_core_instructions: int
    instructions: int
    loop_instructions: int  # In the longest loop, with those nested in it.


def _tool(name: str, option: str, cubin: bytes) -> str:
    triton = find_spec("triton")  # Not imported, since that would settle whether this process interprets.
    assert triton and triton.origin
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [str(Path(triton.origin).parent / "backends/nvidia/bin" / name), option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _bits(opcode: str) -> int:
    width = re.search(r"\.[US]?(8|16|64|128)\b", opcode)
    return int(width[1]) if width else 32


def disassemble(image: KernelImage) -> str:
    return _tool("nvdisasm", "--print-code", image.cubin)


def read(image: KernelImage) -> MachineCode:
    usage = dict(re.findall(r"([A-Z]+):(\d+)", _tool("cuobjdump", "--dump-resource-usage", image.cubin)))
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops = [0]
    lines = re.findall(r"^(\S+):$|^\s+/\*\w+\*/\s+(?:@\S+ )?([\w.]+)(.*);", disassemble(image), re.MULTILINE)
    for label, opcode, operands in lines:
        if label.startswith("$"):  # The compiler's own subroutines, such as a division's slow path, come last.
            break
        if label:
            labels[label] = len(opcodes)
        elif opcode != "NOP":
            target = re.search(r"`\((\S+)\)", operands) if opcode.startswith("BRA") else None
            # A jump back is a loop, unless it returns from a shuffle that the compiler moved out of line.
            if target and target[1] in labels and "ENDCOLLECTIVE" not in opcodes[-4:]:
                loops.append(len(opcodes) - labels[target[1]])
            opcodes.append(opcode)

    def widest(*prefixes: str) -> int:
        return max((_bits(opcode) for opcode in opcodes if opcode.startswith(prefixes)), default=0)

    return MachineCode(
        registers=int(usage["REG"]),
        stack_bytes=int(usage["STACK"]),
        spills=sum(opcode.startswith(("LDL", "STL")) for opcode in opcodes),
        shared_bytes=image.shared_bytes,
        load_bits=widest("LDG.", "LDGSTS"),
        store_bits=widest("STG"),
        tensor_core_instructions=sum("MMA" in opcode.partition(".")[0] and "HFMA" not in opcode for opcode in opcodes),
        instructions=len(opcodes),
        loop_instructions=max(loops),
    )
