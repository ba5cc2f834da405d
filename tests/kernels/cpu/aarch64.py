"""Compile for 64-bit Arm every kernel that some tests use, on an x86 machine.

    python -m tests.kernels.cpu.aarch64 tests/cli/test_doctor.py

The arguments go to pytest. The tests run here on Arm's tiles, 32 registers of 16 bytes, and each
kernel's code is also optimised and assembled for Arm. That code is not run.
"""

import collections
import os
import re
import sys
import tempfile
from unittest import mock

import pytest


def main(arguments):
    from llvmlite import binding
    from numba.core.codegen import JITCodeLibrary

    with mock.patch("platform.machine", lambda: "aarch64"):
        from fasttucker.kernels.cpu.runtime import simd
    assert (simd.VECTOR_BYTES, simd.REGISTERS) == (16, 32)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple("aarch64-unknown-linux-gnu")
    machine, counts = target.create_target_machine(features="+neon", opt=3), collections.Counter()
    optimise_for_this_machine = JITCodeLibrary._optimize_final_module

    def optimise(library):
        # Numba's own reference counting is already lowered for x86, so that becomes a plain call.
        code = re.sub(
            r"(?m)^(declare .*@llvm.x86.atomic.*) immarg", r"\1", str(library._final_module)
        )
        module = binding.parse_assembly(code.replace("@llvm.x86.atomic.", "@atomic."))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
        builder.getModulePassManager().run(module, builder)
        counts["modules"] += 1
        counts["vector multiply-adds"] += machine.emit_assembly(module).count("fmla\tv")
        optimise_for_this_machine(library)

    JITCodeLibrary._optimize_final_module = optimise
    status = pytest.main(arguments)
    print("Compiled for aarch64:", dict(counts))
    return status or not counts["vector multiply-adds"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"NUMBA_CACHE_DIR": cache, "NUMBA_CPU_NAME": "generic"}
        sys.exit(main(sys.argv[1:]))
