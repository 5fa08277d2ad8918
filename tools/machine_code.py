"""Static cost analysis of the SASS machine code that Triton compiles for a kernel."""

import math
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

_SAMPLING_OPCODE = "MUFU.COS"  # occurs wherever normal values are sampled


class MachineCode(NamedTuple):
    instructions: dict  # address -> instruction text
    register_count: int
    spilled_bytes: int

    @classmethod
    def from_cubin(cls, cubin):
        """Disassemble `cubin` with cuobjdump."""
        with tempfile.NamedTemporaryFile() as file:
            file.write(cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
            listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", listing)
        register_count, stack_bytes = re.search(r"REG:(\d+) STACK:(\d+)", listing).groups()
        return cls(
            {int(address, 16): text for address, text in lines},
            int(register_count),
            int(stack_bytes),
        )

    def count_min_instructions(self, sampling_iteration_count, other_iteration_count=1):
        return self._count_path_instructions(
            min, sampling_iteration_count, other_iteration_count, allow_sampling=True
        )

    def count_max_instructions(
        self, sampling_iteration_count, other_iteration_count=1, allow_sampling=True
    ):
        return self._count_path_instructions(
            max, sampling_iteration_count, other_iteration_count, allow_sampling
        )

    def _count_path_instructions(
        self, select_branch, sampling_iteration_count, other_iteration_count, allow_sampling
    ):
        """Count one thread's instructions on the path that `select_branch` (min or max) selects.

        Predicated-off instructions are included. A loop that samples normal values counts
        `sampling_iteration_count` times, and any other loop `other_iteration_count` times. If
        `allow_sampling` is false, paths that sample normal values cost -inf.
        """
        code = self.instructions
        assert not any("CALL" in text for text in code.values()), "calls are not followed"
        jumps = {
            address: int(text.split()[-1], 16) for address, text in code.items() if "BRA" in text
        }
        sampling_addresses = [address for address, text in code.items() if _SAMPLING_OPCODE in text]
        loops = [
            range(target, address + 1) for address, target in jumps.items() if target < address
        ]
        iteration_counts = {
            loop: sampling_iteration_count
            if any(address in loop for address in sampling_addresses)
            else other_iteration_count
            for loop in loops
        }
        cost_to_exit, next_cost = {}, 0
        for address, text in reversed(code.items()):
            branch_costs = [next_cost] if text.startswith("@") or address not in jumps else []
            if jumps.get(address, 0) > address:
                branch_costs.append(cost_to_exit[jumps[address]])
            remaining_cost = 0 if text == "EXIT" else select_branch(branch_costs or [next_cost])
            cost = math.prod(iteration_counts[loop] for loop in loops if address in loop)
            cost_to_exit[address] = next_cost = (
                -math.inf
                if address in sampling_addresses and not allow_sampling
                else cost + remaining_cost
            )
        return next_cost

    def get_max_access_bits(self, opcode):
        """Return the widest `opcode` ("LDG" or "STG") access that occurs 4+ times, in bits."""
        pattern = re.compile(rf"\b{opcode}\.E(?:\.[SU]?(\d+))?")
        access_widths = [
            int(match[1] or 32)
            for match in map(pattern.search, self.instructions.values())
            if match
        ]
        return max((bits for bits in access_widths if access_widths.count(bits) >= 4), default=0)
