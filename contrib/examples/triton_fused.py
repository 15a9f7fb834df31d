"""A tensor-parallel layer's two products, each in one Triton kernel with its collective.

usage: gdactl run -n 4 -- python triton_fused.py [TOKENS,HIDDEN,WIDTH ...]

Each rank has TOKENS / ranks rows of the activations, and WIDTH / ranks of the weights. The program
checks both kernels against PyTorch, and times them beside the collective and torch.matmul.
"""

import functools
import itertools
import os
import statistics
import sys

import gdactl
import gdactl.triton as gt
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

ROWS, COLUMNS, DEPTH = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)  # of a tile
HALF = tl.constexpr(COLUMNS.value // 2)
ELEMENT = tl.constexpr(2)  # bytes
PIECE = tl.constexpr(2048)  # elements, of which each thread loads 16 bytes
FREE, SENT = tl.constexpr(0), tl.constexpr(1)  # signals
# Llama 3 8B's attention and feed-forward layers, and 70B's attention.
SHAPES = "8192,4096,4096", "8192,4096,14336", "8192,8192,8192"


@triton.jit
def note(failure, status):
    if status != 0:
        tl.atomic_max(failure, status)


@triton.jit
def say_free(comm, failure, rank, SIZE: tl.constexpr):
    """This rank's last call has ended, so its peers may write to it again."""
    if tl.program_id(0) == 0:
        for step in range(1, SIZE):
            note(failure, gt.signal(gt.channel(comm, (rank + step) % SIZE), FREE))


@triton.jit
def await_peers(comm, failure, rank, number, value, SIZE: tl.constexpr):
    for step in range(1, SIZE):
        note(failure, gt.wait_until(gt.channel(comm, (rank + step) % SIZE), number, value))


@triton.jit
def flush_peers(comm, failure, rank, SIZE: tl.constexpr):
    for step in range(1, SIZE):
        note(failure, gt.flush(gt.channel(comm, (rank + step) % SIZE)))


@triton.jit
def first_after(tiles, PROGRAMS: tl.constexpr):
    """The programs go on in turn after a loop over `tiles`, so that none is left idle."""
    return (tl.program_id(0) + PROGRAMS - tiles % PROGRAMS) % PROGRAMS


@triton.jit
def corner(tile, m, n):
    """Tiles go down bands of 8, so that those in work together share more of the L2 cache."""
    band = 8 if m // ROWS % 8 == 0 else m // ROWS
    width = n // COLUMNS
    return (tile // (band * width) * band + tile % band) * ROWS, tile // band % width * COLUMNS


@triton.jit
def add_product(total, x, w, row, column, i):
    return tl.dot(x.load([row, i * DEPTH]), w.load([column, i * DEPTH]).T, total)


@triton.jit
def product(x, w, row, column, k):
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for i in range(k // DEPTH):
        total = add_product(total, x, w, row, column, i)
    return total


@triton.jit
def store(out, row, column, total):
    """In halves, which leaves shared memory for a fourth stage of loads."""
    left, right = total.to(tl.bfloat16).reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
    out.store([row, column], left)
    out.store([row, column + HALF], right)


@triton.jit
def store_piece(target, at, piece, end):
    tl.store(tl.multiple_of(target + at + tl.arange(0, piece.numel), 16), piece, at < end)


@triton.jit(do_not_specialize=["rank", "call"])
def all_gather_matmul(
    comm, window, failure, x, w, memory, out, rank, call, m, n, k,
    SIZE: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """out = x @ w.T, where x and `memory` are the window, of which each rank holds m rows at first.

    While a rank multiplies one shard, it sends its own to the peer that needs it next. Each step of
    the product stores a piece there, or a put takes it all if that peer is not mapped.
    """
    count, length, program = m // ROWS * (n // COLUMNS), m * k, tl.program_id(0)
    start = rank * length.to(tl.int64)
    source = memory + start + tl.arange(0, PIECE)
    say_free(comm, failure, rank, SIZE)
    for turn in tl.static_range(SIZE):  # Triton flattens only outermost loops
        shard = (rank + turn) % SIZE
        if turn > 0:
            note(failure, gt.wait_until(gt.channel(comm, shard), SENT, call * PROGRAMS))
            # Pairs with the descriptor's loads, which the wait's acquire does not cover.
            tl.inline_asm_elementwise("fence.proxy.async; // $0", "=r", [], tl.int32, False, 1)
        if turn < SIZE - 1:
            to = gt.channel(comm, (rank + SIZE - 1 - turn) % SIZE)
            note(failure, gt.wait_until(to, FREE, call))
            own = gt.at(window, start * ELEMENT)
            target = gt.peer_pointer(to, own, length * ELEMENT, tl.bfloat16)
            at = program * PIECE
            if target.to(tl.int64) == 0:
                first, last = m * program // PROGRAMS, m * (program + 1) // PROGRAMS
                share = gt.at(window, (start + first * k) * ELEMENT)
                note(failure, gt.put(to, share, share, (last - first) * k * ELEMENT))
                at = length
            piece = tl.load(source + at, at < length)  # a step ahead, which hides its latency
        for tile in tl.range(first_after(turn * count, PROGRAMS), count, PROGRAMS, flatten=True):
            row, column = corner(tile, m, n)
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for i in range(k // DEPTH):
                total = add_product(total, x, w, shard * m + row, column, i)
                if turn < SIZE - 1:
                    store_piece(target, at, piece, length)
                    at = tl.minimum(at + PROGRAMS * PIECE, length)
                    piece = tl.load(source + tl.multiple_of(at, PIECE), at < length)
            store(out, shard * m + row, column, total)
        if turn < SIZE - 1:
            for left in range(at, length, PROGRAMS * PIECE):
                store_piece(target, left, tl.load(source + tl.multiple_of(left, PIECE)), length)
            note(failure, gt.signal(to, SENT))
    flush_peers(comm, failure, rank, SIZE)


@triton.jit
def pack(tile):
    """Orders a tile as the tensor cores' threads hold it, so that it needs no shared memory."""
    return tile.reshape(8, 2, 8, 16, 2, 4, 2).permute(3, 0, 2, 5, 4, 1, 6).reshape(ROWS * COLUMNS)


@triton.jit
def unpack(packed):
    return packed.reshape(16, 8, 8, 4, 2, 2, 2).permute(1, 5, 2, 0, 4, 3, 6).reshape(ROWS, COLUMNS)


@triton.jit(do_not_specialize=["rank", "call"])
def matmul_reduce_scatter(
    comm, window, failure, x, w, memory, out, rank, call, m, n, k,
    SIZE: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """out = this rank's m rows of the sum of all ranks' x @ w.T.

    `memory` is the window. Slot s receives from the rank s before this one, and slot SIZE + s holds
    what is put to the rank s after it. A slot holds packed tiles.
    """
    TILE: tl.constexpr = ROWS * COLUMNS
    count, length = m // ROWS * (n // COLUMNS), m.to(tl.int64) * n
    program, others = tl.program_id(0), (SIZE - 1) * count
    say_free(comm, failure, rank, SIZE)
    await_peers(comm, failure, rank, FREE, call, SIZE)
    targets = ()  # type: tuple
    for other in tl.static_range(1, SIZE):
        peer = gt.channel(comm, (rank + other) % SIZE)
        theirs = gt.peer_pointer(peer, gt.at(window), SIZE * length * ELEMENT, tl.bfloat16)
        targets += (tl.where(theirs.to(tl.int64) != 0, theirs, memory + SIZE * length),)
    for tile in tl.range(program, others, PROGRAMS, flatten=True):
        row, column = corner(tile % count, m, n)
        part = product(x, w, (rank + 1 + tile // count) % SIZE * m + row, column, k)
        target = targets[0]
        for each in tl.static_range(1, SIZE - 1):
            target = tl.where(tile // count == each, targets[each], target)
        places = target + length + tile.to(tl.int64) * TILE + tl.arange(0, TILE)
        tl.store(tl.multiple_of(places, 16), pack(part.to(tl.bfloat16)))
    for step in range(1, SIZE):
        to = gt.channel(comm, (rank + step) % SIZE)
        if gt.peer_pointer(to, gt.at(window), 0, tl.bfloat16).to(tl.int64) == 0:
            for tile in range(first_after((step - 1) * count, PROGRAMS), count, PROGRAMS):
                offset = (step * length + tl.cast(tile, tl.int64) * TILE) * ELEMENT
                source = gt.at(window, offset + SIZE * length * ELEMENT)
                note(failure, gt.put(to, gt.at(window, offset), source, TILE * ELEMENT))
        note(failure, gt.signal(to, SENT))

    await_peers(comm, failure, rank, SENT, call * PROGRAMS, SIZE)
    for tile in tl.range(first_after(others, PROGRAMS), count, PROGRAMS, flatten=True):
        row, column = corner(tile, m, n)
        total = product(x, w, rank * m + row, column, k)
        for slot in tl.static_range(1, SIZE):
            total += unpack(tl.load(memory + slot * length + tile * TILE + tl.arange(0, TILE)))
        store(out, row, column, total)
    flush_peers(comm, failure, rank, SIZE)


def tiles(matrix, rows, columns):
    return TensorDescriptor.from_tensor(matrix, [rows.value, columns.value])


class Layer:
    """The buffers of one kernel, which gives `out` the same value as `unfused` does."""

    def __init__(self, job, m, n, k, elements):
        if m % ROWS.value or n % COLUMNS.value or k % DEPTH.value:
            sys.exit(f"{m} x {n} x {k} is not made of tiles of 128 x 256 x 64")
        if m * max(n, k) >= 2**30:
            sys.exit(f"{m} x {n} x {k} is too large for offsets of 32 bits")
        self.job, self.comm = job, job.comm
        self.window = job.comm.window(elements * ELEMENT.value)
        self.handle = gt.handle(job.comm, self.window)
        self.memory = self.window.torch(torch.bfloat16)
        self.w = self.memory.new_empty(n, k)
        self.shape = m, n, k

    @functools.cached_property
    def arguments(self):
        handles = self.job.handle, self.handle, self.job.failure
        x, w = tiles(self.x, ROWS, DEPTH), tiles(self.w, COLUMNS, DEPTH)
        return *handles, x, w, self.memory, tiles(self.out, ROWS, HALF), self.comm.rank

    def launch(self, kernel):
        job = self.job
        job.calls += 1
        kernel[(job.programs,)](*self.arguments, job.calls, *self.shape, **job.options)


class Gather(Layer):
    def __init__(self, job, tokens, hidden, width):
        m, n = tokens // job.comm.size, width // job.comm.size
        super().__init__(job, m, n, hidden, tokens * hidden)
        self.x, self.out = self.memory.view(tokens, hidden), self.memory.new_empty(tokens, n)
        self.own = self.x.chunk(job.comm.size)[job.comm.rank]

    def randomize(self):
        """Returns the right result. Every rank draws the same numbers."""
        whole = torch.randn_like(self.x)
        self.x.zero_()
        self.own.copy_(whole.chunk(self.comm.size)[self.comm.rank])
        self.w.normal_(0, (1 + self.comm.rank) / self.w.shape[1] ** 0.5 / self.comm.size)
        return whole.float() @ self.w.float().T

    def fused(self):
        self.launch(all_gather_matmul)

    def unfused(self):
        self.comm.all_gather(self.own, self.x)
        self.product()

    def product(self):
        torch.matmul(self.x, self.w.T, out=self.out)


class Scatter(Layer):
    def __init__(self, job, tokens, hidden, width):
        m, k = tokens // job.comm.size, width // job.comm.size
        super().__init__(job, m, hidden, k, 2 * tokens * hidden)
        self.x, self.out = self.memory.new_empty(tokens, k), self.memory.new_empty(m, hidden)
        self.whole = self.memory.view(2, tokens, hidden)[0]

    def randomize(self):
        right = 0
        for rank in range(self.comm.size):
            x = torch.randn_like(self.x)
            w = torch.randn_like(self.w) / (self.w.shape[1] * self.comm.size) ** 0.5
            right += x.chunk(self.comm.size)[self.comm.rank].float() @ w.float().T
            if rank == self.comm.rank:
                self.x.copy_(x)
                self.w.copy_(w)
        return right

    def fused(self):
        self.launch(matmul_reduce_scatter)

    def unfused(self):
        self.product()
        self.comm.reduce_scatter(self.whole, self.out)

    def product(self):
        torch.matmul(self.x, self.w.T, out=self.whole)


class Job:
    def __init__(self, comm):
        if comm.size < 2:
            sys.exit("this takes at least 2 ranks")
        self.comm, self.handle, self.calls = comm, gt.handle(comm), 0
        self.failure = torch.zeros(1, dtype=torch.int64, device="cuda")
        # Programs wait for other ranks' programs, so those of all ranks on a GPU must fit at once.
        # Each rank also leaves an SM to the engine, whose copies within a GPU are kernels.
        gpu = torch.cuda.get_device_properties(comm.gpu)
        own = torch.tensor(list(gpu.uuid.bytes), device="cuda")
        everyone = own.new_empty(comm.size, len(own))
        comm.all_gather(own, everyone)
        programs = gpu.multi_processor_count // (everyone == own).all(1).sum(0, keepdim=True)
        comm.all_reduce(programs, op="min")
        self.programs = int(programs) - 1
        self.options = {"SIZE": comm.size, "PROGRAMS": self.programs, "num_warps": 8}
        # With the other paths' code, the product's loop would spill registers.
        libraries = gt.extern_libs(mapped_only=gt.all_mapped(comm))
        self.options |= {"num_stages": 4, "extern_libs": libraries}

    def check(self, layer):
        for call in layer.fused, layer.unfused, layer.fused:
            right = layer.randomize()
            self.meet()
            call()
            torch.cuda.synchronize()  # a copy that waits for the kernel could hold the engine's up
            if status := int(self.failure):
                sys.exit(f"a device call has failed with gda_status {status}")
            torch.testing.assert_close(layer.out.float(), right, rtol=0.02, atol=0.03)

    def meet(self):
        """On a shared GPU, a waiting kernel would keep its SMs from a rank that is behind."""
        self.comm.barrier()
        self.comm.synchronize()

    def microseconds(self, call, repeats=20):
        """The slowest rank's mean."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.meet()
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        end.synchronize()
        taken = torch.tensor([1000 * start.elapsed_time(end) / repeats], device="cuda")
        self.comm.all_reduce(taken, op="max")
        return float(taken)

    def compare(self, *calls):
        """Medians over every order of the calls, since a GPU's clock follows its recent power."""
        times = {call: [] for call in calls}
        for order in 2 * list(itertools.permutations(calls)):
            for call in order:
                times[call].append(self.microseconds(call))
        return map(statistics.median, times.values())


def main():
    os.environ.setdefault("GDA_BLOCKS", "32")  # nothing runs beside the unfused collective
    with gdactl.join(memory="gpu") as comm:
        torch.cuda.set_device(comm.gpu)
        torch.manual_seed(1)
        job = Job(comm)
        for shape in sys.argv[1:] or SHAPES:
            for kind in Gather, Scatter:
                layer = kind(job, *map(int, shape.split(",")))
                job.check(layer)
                times = job.compare(layer.fused, layer.unfused, layer.product)
                text = "fused {:.0f} us, unfused {:.0f} us, the product alone {:.0f} us"
                if comm.rank == 0:
                    print(kind.__name__, shape, "is right:", text.format(*times), flush=True)
                job.check(layer)
                layer.window.close()


if __name__ == "__main__":
    main()
