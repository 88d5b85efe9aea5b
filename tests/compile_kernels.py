"""Compile every kernel for one CUDA architecture, without a GPU, and print its resources as JSON.

Run as `python tests/compile_kernels.py SM DTYPE`, with TRITON_INTERPRET unset. The operations are called
as the models call them, so Triton specialises each kernel on the real strides and sizes.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from rgbtdet import kernels
from rgbtdet.bench import cases


class AbsentGPU:
    def __init__(self, sm):
        self.sm = sm

    def get_current_target(self):
        return GPUTarget("cuda", self.sm, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def model_cases(dtype):
    cpu = torch.device("cpu")
    for channels, stride in [(3, 8), (1, 8), (3, 4), (1, 4), (1, 2)]:
        yield cases.dct_pool((1, channels, 512, 640), dtype, cpu, stride)
    for window in (2, 8, 16):
        yield cases.window_attention((1, 256, 64, 80), dtype, cpu, window)
    # The last shape's sizes of 1 become constants, which is a different compilation.
    for shape in [(1, 256, 64, 80), (1, 128, 32, 40), (1, 64, 8, 10), (1, 32, 1, 1)]:
        for case in (cases.window_attention, cases.haar_split, cases.haar_merge):
            yield case(shape, dtype, cpu)
    for shape in [(1, 256, 64, 80), (1, 128, 1, 1)]:
        yield cases.group_norm_relu(shape, dtype, cpu)


def resources(binary, constants):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        # A stack frame need not be a spill: LLVM can leave an unused byte in one. Only the machine code tells.
        command = [triton.knobs.nvidia.nvdisasm.path, cubin.name]
        code = "" if "STACK:0 " in usage else subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {
        "kernel": binary.name,
        "constants": constants,
        "shared": binary.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spills": len(re.findall(r"\b(?:STL|LDL)\b", code)),
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32|cp\.async\.cg\S* .*0x10", binary.asm["ptx"])),
    }


def main(sm, dtype):
    triton.runtime.driver.set_active(AbsentGPU(int(sm)))
    compiled = {}

    def compile_only(kernel, grid):
        def call(*arguments, **constants):
            binary = kernel.warmup(*arguments, grid=grid, **constants)
            compiled[binary.hash] = binary, constants

        return call

    JITFunction.__getitem__ = compile_only
    with kernels.backend("triton"):
        for case in model_cases(getattr(torch, dtype)):
            with torch.no_grad():
                upstream = case()
            case.with_gradients(upstream)
        for levels, classes in [([5120, 1280, 320, 80], 3), ([5120, 1280, 320, 80, 20], 1)]:
            kernels.nms(*cases.scored_boxes(1, levels, classes, "cpu"), torch.tensor(0.05), levels, 0.3, 1000, 100)
    print(json.dumps([resources(*entry) for entry in compiled.values()], default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])
