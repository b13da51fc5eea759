"""Chooses XLA's matrix products on a CPU, and tidies up after its compiler."""

import ctypes
import functools
import os
import platform

import tensorflow as tf

# YNNPACK keeps the reductions, and the products go to oneDNN.
_FLAG = "--xla_cpu_experimental_ynn_fusion_type"


@functools.cache
def prefer_onednn() -> None:
    """Asks for the kernels that are faster in float32 on x86-64, unless XLA_FLAGS has chosen.

    XLA reads its flags once, when the process first compiles, so this may come too late to count.
    The variable is then put back: another program's XLA may not know the flag, and would abort.
    """
    theirs = os.environ.get("XLA_FLAGS", "")
    # Text that is no flag names a file of flags.
    if platform.machine() != "x86_64" or _FLAG in theirs or theirs.strip()[:1] not in ("", "-"):
        return
    os.environ["XLA_FLAGS"] = f"{theirs} {_FLAG}=reduce"
    try:
        with tf.init_scope(), tf.device("CPU:0"):
            tf.function(lambda x: -x, jit_compile=True, autograph=False)(tf.constant(0.0))
    finally:
        os.environ["XLA_FLAGS"] = theirs
        if not theirs:
            del os.environ["XLA_FLAGS"]


def release_memory() -> None:
    """Compiling and saving free hundreds of megabytes, which glibc would keep for their thread."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
