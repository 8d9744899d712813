"""Run as a program, since Liger patches classes for good: train with its real SwiGLU kernel.

Triton's interpreter runs the kernel on the CPU. Prints what `unchanged` finds in each case.
"""

import gc
import itertools
import json
import os
import sys
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from rigs import oracle

convert = interpreter._implicit_cvt


def with_floats(value):
    """Compiled kernels take a Python float as a float32. The interpreter leaves it as it is."""
    if not isinstance(value, float):
        return convert(value)
    return tl.tensor(interpreter.TensorHandle(np.float32([value]), tl.float32), tl.float32)


if __name__ == "__main__":
    gc.freeze()  # or each training would walk every import
    launched = []
    interpreter._implicit_cvt = lambda value: launched.append(None) or with_floats(value)
    found = {}
    for beta, checkpointing in itertools.product((0.0, 0.1), (False, True)):
        settings = {
            "use_liger_kernel": True,
            "liger_kernel_config": {"swiglu": True, "rms_norm": False, "rope": False},
            "beta": beta,
            "activation_checkpointing": checkpointing,
            "per_device_train_batch_size": 8,  # the interpreter takes a token at a time
            "max_steps": 5,
        }
        name = f"beta {beta}, checkpointing {checkpointing}"
        found[name] = oracle.unchanged(Path(sys.argv[1]) / name, settings.copy)
    assert launched
    print(json.dumps(found))
