"""Counts the primes below 100 million on the cluster's GPUs, and checks the answer.

    gpuyard submit --properties-file examples/gpus.properties examples/primes.py

Each task counts one block on its own GPU, and the driver recounts a block on each of its GPUs.
CUDA is called through the driver's library, so nothing has to be installed. Where there is no
CUDA, or the GPUs are simulated, a sieve on the CPU does the counting.
"""

import ctypes
import math
import sys
from collections import Counter

import gpuyard

LIMIT, BLOCK = 100_000_000, 2_000_000
EXPECTED = 5_761_455

# One thread per number: trial division, then an atomic add.
KERNEL = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry count_primes(.param .u32 first, .param .u32 stop, .param .u64 total) {
    .reg .pred p;
    .reg .u32 n, d, t, block, width;
    .reg .u64 out;
    mov.u32 block, %ctaid.x;    mov.u32 width, %ntid.x;    mov.u32 t, %tid.x;
    mad.lo.u32 n, block, width, t;
    ld.param.u32 t, [first];    add.u32 n, n, t;
    ld.param.u32 t, [stop];     setp.ge.u32 p, n, t;       @p ret;
    setp.lt.u32 p, n, 2;        @p ret;
    mov.u32 d, 2;
NEXT:
    mul.lo.u32 t, d, d;         setp.gt.u32 p, t, n;       @p bra PRIME;
    rem.u32 t, n, d;            setp.eq.u32 p, t, 0;       @p ret;
    add.u32 d, d, 1;            bra NEXT;
PRIME:
    ld.param.u64 out, [total];
    red.global.add.u32 [out], 1;
    ret;
}
"""


def count_with_cuda(cuda: ctypes.CDLL, device: int, first: int, stop: int) -> int:
    def call(name: str, *arguments: object) -> None:
        if code := getattr(cuda, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {code}")

    ref = ctypes.byref
    card, context = ctypes.c_int(), ctypes.c_void_p()
    call("cuDeviceGet", ref(card), device)
    call("cuDevicePrimaryCtxRetain", ref(context), card)
    call("cuCtxSetCurrent", context)
    module, kernel, total = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint64()
    call("cuModuleLoadData", ref(module), KERNEL)
    call("cuModuleGetFunction", ref(kernel), module, b"count_primes")
    call("cuMemAlloc_v2", ref(total), ctypes.c_size_t(4))
    call("cuMemsetD32_v2", total, 0, ctypes.c_size_t(1))
    values = ctypes.c_uint32(first), ctypes.c_uint32(stop), total
    pointers = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values))
    blocks = math.ceil((stop - first) / 256)
    call("cuLaunchKernel", kernel, blocks, 1, 1, 256, 1, 1, 0, None, pointers, None)
    count = ctypes.c_uint32()
    call("cuMemcpyDtoH_v2", ref(count), total, ctypes.c_size_t(4))
    call("cuMemFree_v2", total)
    call("cuModuleUnload", module)
    return count.value


def count_with_sieve(first: int, stop: int) -> int:
    first = max(first, 2)
    prime = bytearray([1]) * (stop - first)
    for d in [2, *range(3, math.isqrt(stop) + 1, 2)]:
        start = max(d * d, -(-first // d) * d) - first
        prime[start::d] = bytes(len(range(start, len(prime), d)))
    return prime.count(1)


def count_block(first: int, device: int | None) -> tuple[int, str]:
    """Counts one block. `device` is CUDA's number in this process, which sees only its own GPUs."""
    try:
        cuda = None if device is None else ctypes.CDLL("libcuda.so.1")
    except OSError:
        cuda = None
    if cuda and device is not None and cuda.cuInit(0) == 0:
        return count_with_cuda(cuda, device, first, first + BLOCK), "CUDA"
    return count_with_sieve(first, first + BLOCK), "CPU"


def task(first: int) -> tuple[int, str]:
    me = gpuyard.task_context()
    count, how = count_block(first, me.devices[0] if me.devices and not me.simulated else None)
    gpus = ",".join(me.resources.get("gpu", ["none"])) + " (simulated)" * me.simulated
    return count, f"executor {me.executor} on {me.worker}, GPU {gpus}, by {how}"


def main() -> None:
    blocks = range(0, LIMIT, BLOCK)
    with gpuyard.Context() as ctx:
        held = ",".join(ctx.resources.get("gpu", ["none"])) + " (simulated)" * ctx.simulated
        print(f"driver holds GPUs {held}")
        counts, places = zip(*ctx.map(task, blocks), strict=True)
        for device in ctx.devices:
            again, _ = count_block(blocks[device], None if ctx.simulated else device)
            if again != counts[device]:
                sys.exit(f"block {device}: a task found {counts[device]}, the driver {again}")
    for place, done in sorted(Counter(places).items()):
        print(f"{done:3} blocks: {place}")
    if sum(counts) != EXPECTED:
        sys.exit(f"wrong: counted {sum(counts):,} primes, and there are {EXPECTED:,}")
    print(f"{sum(counts):,} primes below {LIMIT:,}: correct")


if __name__ == "__main__":
    main()
