"""Runs a program on a GPU: writes its functor for csrc/cuda/edge_program.cuh, and launches that."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gnnlayers._compiler import nvrtc
from gnnlayers._compiler.formula import CUDA_TYPES, in_cuda, inputs
from gnnlayers._compiler.program import SHARED, Output, from_text, passes
from gnnlayers.graph import CSR, EDGE, SOURCE, TARGET, work_length

_MERGES = {
    "sum": ("0", "a + b"),
    "max": ("-INFINITY", "most(a, b)"),
    "min": ("INFINITY", "least(a, b)"),
}
_BLOCK, _WIDE, _WARP_BITS, _CACHE_LINE_BITS, _MOST_TILES = 128, 4, 5, 3, 65535
_LEAST_LINE = 8  # of lanes whose columns are not packed; fewer would move parts of a sector
_CHUNK_BITS, _FINE_CHUNK_BITS = 8, 4  # as in csrc/common/csr.h

_SOURCE = """#include "cuda/edge_program.cuh"
using namespace gnnlayers;
using namespace gnnlayers::cuda;
struct Program {{
  using A = {accumulator};
  static constexpr int kOuter = {outer}, kInner = {inner}, kWidth = {width};
  static constexpr bool kPacked = {packed:d};
  static constexpr int kLineBits = {line_bits}, kSubwarpBits = {bits};
  static constexpr int kInFlight = {in_flight}, kReduced = {reduced};
  static constexpr int kNamesEdges = {names_edges}, kIndices = {indices};
  struct Own {{ {own_fields} }};
  struct Edge {{ {edge_fields} }};
  static A start(int k) {{ return {starts}0; }}
  static A merge(int k, A a, A b) {{ return {merges}0; }}
  static void read(const Table* t, Place p, int row, Own& own) {{ {own_reads} }}
  static void read(const Table* t, Place p, ProgramRows<Program> rows, Edge& edge) {{
    {edge_reads}
  }}
  static void write(const Table* t, Place p, int row, int k, const A* sums) {{ {writes} }}
  static void add(const Table* t, Place p, const Own& own, const Edge& edge, int id,
                  Pack<A, kWidth>* sums) {{
    A stored[{stored}][kWidth] = {{}};
    if (id >= 0) {{
#pragma unroll
      for (int v = 0; v < kWidth; ++v) {{
        if (!has<Program>(p, v)) continue;
        {body}
      }}
      {stores}
    }}
    {inner_sums}
  }}
}};
GNN_PROGRAM_KERNEL(chunks, Program, false, {tables})
GNN_PROGRAM_KERNEL(merge, Program, true, {tables})
"""


class Read(NamedTuple):
    """How a pass reads an operand. `by` is a role of the pass's CSR, so TARGET is its own row."""

    number: int
    by: int
    dtype: torch.dtype
    has_inner: bool


class Lanes(NamedTuple):
    outer: int
    inner: int
    width: int  # the columns of a lane
    packed: bool  # whether those are neighbors, which move as one word
    line_bits: int
    bits: int  # of a sub-warp

    @property
    def lines(self) -> int:
        return self.outer * -(-self.inner // (self.width << self.line_bits))

    @property
    def tiles(self) -> int:
        return -(-(self.lines << self.line_bits) >> self.bits)


def _body(reads: Sequence[Read], outputs: Sequence[Output]) -> Iterator[str]:
    of_input = {read.number: read for read in reads}

    def value(number: int) -> str:
        holder = "own" if of_input[number].by in (TARGET, SHARED) else "edge"
        return f"{holder}.t{number}{'.at[v]' * of_input[number].has_inner}"

    lines, name = in_cuda([output.formula for output in outputs], value)
    yield from lines
    reduced = [output for output in outputs if output.onto != EDGE]
    for k, output in enumerate(reduced):
        yield f"sums[{k}].at[v] = merge({k}, sums[{k}].at[v], {name[output.formula]});"
    for k, output in enumerate(outputs[len(reduced) :]):
        yield f"stored[{k}][{'0] +' if output.reduce else 'v] '}= {name[output.formula]};"


def source_of(
    reads: tuple[Read, ...], outputs: tuple[Output, ...], lanes: Lanes, dtype: torch.dtype
) -> str:
    """Its tables are the `reads`, and then the `outputs`, of which the reduced ones come first."""
    fields: dict[str, list[str]] = {"own": [], "edge": []}
    loads: dict[str, list[str]] = {"own": [], "edge": []}
    for table, (number, by, kind, has_inner) in enumerate(reads):
        holder = "own" if by in (TARGET, SHARED) else "edge"
        row = {TARGET: "row", SHARED: "0", EDGE: "rows.edge"}.get(by, f"rows.ends[{by - SOURCE}]")
        held, read = CUDA_TYPES[kind], f"*line_of<{CUDA_TYPES[kind]}>"
        if has_inner:
            held, read = f"Pack<{held}, kWidth>", f"load<Program, {held}, {by in (EDGE, TARGET):d}>"
        fields[holder].append(f"{held} t{number};")
        loads[holder].append(f"{holder}.t{number} = {read}(t[{table}], {row}, p);")
    reduced = sum(output.onto != EDGE for output in outputs)
    writes, stores, inner_sums = [], [], []
    for k, output in enumerate(outputs):
        store = f"store<Program, {CUDA_TYPES[output.dtype]}>(t[{len(reads) + k}]"
        own = f"stored[{k - reduced}]"
        if output.onto != EDGE:
            writes.append(f"if (k == {k}) {store}, row, p, sums);")
        elif output.reduce:
            inner_sums.append(f"store_sum<Program>(t[{len(reads) + k}], id, p, id >= 0, {own}[0]);")
        else:
            stores.append(f"{store}, id, p, {own});")
    merges = [_MERGES[output.reduce] for output in outputs[:reduced]]
    wide_reads = sum(read.has_inner and read.by not in (TARGET, SHARED) for read in reads)
    body = [*_body(reads, outputs)]
    return _SOURCE.format(
        **lanes._asdict(),
        accumulator=CUDA_TYPES[dtype],
        # Rows in flight hide their latency, and cost registers and time to compile.
        in_flight=4 if wide_reads <= 3 and len(body) <= 16 else 2,
        reduced=reduced,
        stored=max(len(outputs) - reduced, 1),
        names_edges=int(reduced < len(outputs) or any(read.by == EDGE for read in reads)),
        indices=sum({1 << read.by - SOURCE for read in reads if SOURCE <= read.by < SHARED}),
        starts="".join(f"k == {k} ? A({start}) : " for k, (start, _) in enumerate(merges)),
        merges="".join(f"k == {k} ? {merge} : " for k, (_, merge) in enumerate(merges)),
        own_fields=" ".join(fields["own"]),
        edge_fields=" ".join(fields["edge"]),
        own_reads=" ".join(loads["own"]),
        edge_reads=" ".join(loads["edge"]),
        writes=" ".join(writes),
        body="\n        ".join(body),
        stores=" ".join(stores),
        inner_sums=" ".join(inner_sums),
        tables=len(reads) + len(outputs),
    )


def _table(tensor: Tensor) -> tuple[int, int, int]:
    (rows, outer, _), (row_stride, outer_stride, _) = tensor.shape, tensor.stride()
    return tensor.data_ptr(), row_stride * (rows > 1), outer_stride * (outer > 1)


def _has_inner(tensor: Tensor) -> bool:
    return tensor.shape[2] > 1 and tensor.stride(2) != 0


def is_aligned(tensor: Tensor, width: int, counts: Sequence[int]) -> bool:
    """Whether it can move in packs of `width` elements, given its sizes or strides that matter."""
    has_whole_packs = math.gcd(*counts) % width == 0
    return has_whole_packs and tensor.data_ptr() % min(width * tensor.itemsize, 16) == 0


def _moves_in_packs(inner: int) -> bool:
    return inner % _WIDE == 0


def _readable(tensor: Tensor) -> Tensor:
    if not _has_inner(tensor):
        return tensor
    if tensor.stride(2) == 1 and (
        not _moves_in_packs(tensor.shape[2]) or is_aligned(tensor, _WIDE, _table(tensor)[1:])
    ):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _bits(count: int) -> int:
    return min((count - 1).bit_length(), _WARP_BITS)


def lanes_of(shape: Sequence[int], narrows: bool) -> Lanes:
    """A sub-warp that `narrows` to a cache line keeps its tile of the gathered rows in L2."""
    outer, inner = shape
    packed = _moves_in_packs(inner)
    width = _WIDE if packed or inner > _LEAST_LINE else 1
    line_bits = _bits(
        inner // width if packed else max(-(-inner // width), min(inner, _LEAST_LINE))
    )
    narrows = narrows and outer * inner >= 2 * _WIDE << _CACHE_LINE_BITS  # or a tile is most of it
    bits = max(min(_bits(outer << line_bits), _CACHE_LINE_BITS if narrows else _WARP_BITS), 2)
    return Lanes(outer, inner, width, packed, min(line_bits, bits), bits)


class Kind(NamedTuple):
    """What a plan needs to know of an operand."""

    dtype: torch.dtype
    has_inner: bool
    sixteenths: int = 0  # of the cache that it would fill, up to 16

    @staticmethod
    def of(tensor: Tensor, cache_bytes: int) -> "Kind":
        return Kind(tensor.dtype, _has_inner(tensor), min(16 * tensor.nbytes // cache_bytes, 16))


class Kernel(NamedTuple):
    """Of one pass."""

    onto: int
    numbers: tuple[int, ...]  # of its outputs
    reads: tuple[Read, ...]
    lanes: Lanes
    source: str
    reduced: int  # how many of its outputs are; they come first
    summed: list[int]  # the numbers of those that sum over the inner axis


@functools.lru_cache(1024)
def kernels(text: str, kinds: tuple[Kind, ...], shape: tuple[int, ...]) -> list[Kernel]:
    program, found = from_text(text), []
    for onto, by, numbers, outputs in passes(text):
        used = inputs(output.formula for output in outputs)
        reads = tuple(Read(k, by[k], kinds[k].dtype, kinds[k].has_inner) for k in used)
        gathered = sum(kinds[r.number].sixteenths for r in reads if SOURCE <= r.by < SHARED)
        # An edge's own row moves fastest whole, which only gathers of twice the cache outweigh.
        streams = any(read.by == EDGE and read.has_inner for read in reads)
        lanes = lanes_of(shape, gathered >= (32 if streams else 8) and outputs[-1].onto != EDGE)
        if lanes.tiles > _MOST_TILES:
            raise nvrtc.CompileError("its rows are too wide")
        source = source_of(reads, outputs, lanes, program.dtype)
        summed = [k for k in numbers if program.outputs[k].reduce == "inner"]
        reduced = sum(output.onto != EDGE for output in outputs)
        found.append(Kernel(onto, numbers, reads, lanes, source, reduced, summed))
    return found


@functools.cache
def _cache_bytes(device: int) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size


def _graph_words(adj: CSR) -> tuple[int, int, list[int]]:
    """Its chunks, its blocks of positions, and the first fields of `ProgramArgs`."""
    rowptr, work, _, (perm, _, *others) = adj.arrays
    rows = len(rowptr) - 1
    blocks = (work.numel() // 4 - rows) // 2
    bits = _FINE_CHUNK_BITS if work.numel() > work_length(rows, adj.num_edges) else _CHUNK_BITS
    indices = [0 if index is None else index.data_ptr() for index in (perm, *others)]
    sizes, absent = [adj.size(SOURCE + k) for k in range(len(others))], [0] * (2 - len(others))
    words = [work.data_ptr(), rows + blocks, blocks, bits, *indices, *absent, *sizes, *absent]
    return rows + blocks, blocks, words


def run(
    text: str, adj: CSR, operands: list[Tensor], shape: Sequence[int], outs: list[Tensor]
) -> None:
    like, dtype = outs[0], from_text(text).dtype
    operands, device = [*map(_readable, operands)], like.get_device()
    kinds = tuple([Kind.of(operand, _cache_bytes(device)) for operand in operands])
    for onto, numbers, reads, lanes, source, reduced, summed in kernels(text, kinds, (*shape,)):
        (chunks, blocks, words), tiles = _graph_words(adj.by(onto)), lanes.tiles
        columns = reduced * (tiles << lanes.bits) * lanes.width
        partials = like.new_empty(2 * blocks * columns, dtype=dtype)
        lines = {k: like.new_empty(adj.num_edges, lanes.lines, 1, dtype=dtype) for k in summed}
        tables = [operands[read.number] for read in reads]
        tables += [lines.get(k, outs[k]) for k in numbers]
        words += [partials.data_ptr(), *[word for table in tables for word in _table(table)]]
        for name, count in (("chunks", chunks), ("merge", blocks * bool(reduced))):
            if count:
                grid = -(-(count << lanes.bits) // _BLOCK), tiles
                nvrtc.launch(source, name, device, grid, _BLOCK, words)
        for k, parts in lines.items():
            outs[k].copy_(parts.view(len(parts), lanes.outer, -1).sum(2, keepdim=True))
