"""Kernels that must not compile."""

import gdactl.triton as gt
import triton
import triton.language as tl


@triton.jit
def no_place(comm, window):
    gt.put(gt.channel(comm, 0), window, window, 8)


@triton.jit
def a_block(comm):
    gt.signal(gt.channel(comm, 0), tl.arange(0, 4))
