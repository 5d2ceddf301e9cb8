// Turns tensors and named tuples into the kernels' argument structs, and copies the tensors whose
// strides a kernel cannot take. gnnlayers/_backend/_cpu.pyi says what each argument is.
#include "binding/kernels.h"

#include <pybind11/eval.h>

#include <optional>

#include "binding/method.h"

namespace gnnlayers {
namespace {

#define GNN_COMBINE_NAME(Functor, name) name,

constexpr Name kCombines[] = {GNN_COMBINES(GNN_COMBINE_NAME)};
constexpr Name kDerivatives[] = {"", "lhs", "rhs"};
constexpr Name kReducers[] = {"sum",         "min",     "max",    "counted min",
                              "counted max", "moments", "softmax"};
constexpr Name kRspmmSteps[] = {"forward", "backward", "backward by weight"};
constexpr Name kRelations[] = {"add", "mul", "rotate"};
constexpr Name kAggregates[] = {"sum", "mean", "min", "max", "pna"};
constexpr Name kAttentionSteps[] = {"forward", "backward by target", "backward by source"};
constexpr Name kScores[] = {"additive", "gatv2", "dot"};

// As in gnnlayers/graph/csr.py.
enum Index { kEdge, kTarget, kSource };
constexpr int64_t kUnsplit = -1;  // as in build_csr.py

// A tensor without elements has no address, but null means absent.
const void* const kNoElements = reinterpret_cast<void*>(16);

int32_t* index_at(const py::tuple& indices, int index) { return address<int32_t>(indices[index]); }

Csr csr_of(py::handle rowptr, py::handle work, int positions, int64_t ticket = 0) {
  Csr csr{address<int32_t>(rowptr), address<WorkItem>(work), length(rowptr) - 1, positions};
  // A work list's length tells whether it is a fine one.
  if (csr.work && elements(work) > 4 * (csr.chunks() + csr.blocks()))
    csr.chunk_bits = kFineChunkBits;
  csr.may_split = positions > csr.chunk() && ticket != kUnsplit && !is_unsplit(ticket);
  checked_count(csr.chunks());
  return csr;
}

Csr csr_of(py::handle arrays) {
  return csr_of(GNN_FIELD(arrays, "rowptr"), GNN_FIELD(arrays, "work"),
                length(py::tuple(GNN_FIELD(arrays, "indices"))[kTarget]),
                GNN_FIELD(arrays, "ticket").cast<int64_t>());
}

// A tensor with elements of so many bytes, or None. A weight or a mask has no inner axis, and an
// axis of size 1 broadcasts.
Operand operand_of(Call& call, py::handle tensor, const int32_t* index, int bytes, bool has_inner) {
  if (tensor.is_none()) return {};
  const Axes size = sizes(tensor);
  const bool has_outer = size.count() > 1 + has_inner && size[1] > 1, has_rows = size[0] > 1;
  has_inner = has_inner && size[-1] > 1;
  Axes stride = strides(tensor);
  if ((has_inner && stride[-1] > 1) || (has_rows && stride[0] > kMostColumns)) {
    stride = strides(tensor = call.contiguous(tensor));
  }
  const void* data = address(tensor);
  return {data ? data : kNoElements, index,
          checked_count(size[0]),    static_cast<uint32_t>(has_rows ? stride[0] * bytes : 0),
          has_outer ? stride[1] : 0, has_inner ? stride[-1] : 0};
}

// Reads Python's `Operand`s, given each index of the edges in the order of the positions.
struct Reader {
  Call& call;
  py::tuple indices;

  const int32_t* index_of(py::handle operand) const {
    return index_at(indices, GNN_FIELD(operand, "by").cast<int>());
  }

  Operand rows(py::handle operand, bool is_weight = false) const {
    const py::object data = GNN_FIELD(operand, "data");
    if (data.is_none()) return {};
    return operand_of(call, data, index_of(operand), greater(call.bytes(), 4 * is_weight),
                      !is_weight);
  }

  Message message(py::handle given) const {
    return {named<CombineKind>(GNN_FIELD(given, "combine"), kCombines),
            rows(GNN_FIELD(given, "lhs")), rows(GNN_FIELD(given, "rhs")),
            rows(GNN_FIELD(given, "weight"), true)};
  }

  EdgeTerms terms(py::handle mask, py::handle given, py::handle backward, py::handle shape) const {
    const Axes size{py::tuple(py::reinterpret_borrow<py::object>(shape))};
    const int outer = size.count() == 2 ? checked_count(size[0]) : 1,
              inner = checked_count(size[-1]);
    check_columns(int64_t{outer} * inner);
    const BackwardMask masking{message(GNN_FIELD(backward, "message")),
                               rows(GNN_FIELD(backward, "extreme")),
                               named<Derivative>(GNN_FIELD(backward, "derivative"), kDerivatives)};
    return {call.dtype,
            outer,
            inner,
            message(given),
            masking,
            operand_of(call, mask, mask.is_none() ? nullptr : index_at(indices, kEdge), 1, false)};
  }
};

void call_spmm(Call& call, py::handle arrays, py::handle mask, py::handle message,
               py::handle backward, py::handle shape, py::handle reduce, py::handle epilogue,
               double empty_bound, py::list outs) {
  const Reader reader{call, GNN_FIELD(arrays, "indices")};
  py::object addend = GNN_FIELD(epilogue, "addend");
  if (!addend.is_none() && sizes(addend).count() == 1) addend = addend.attr("unsqueeze")(0);
  const bool mean = reduce.cast<Name>() == "mean";
  SpmmArgs args{
      reader.terms(mask, message, backward, shape),
      mean ? ReducerKind::kSum : named<ReducerKind>(reduce, kReducers),
      csr_of(arrays),
      index_at(reader.indices, kTarget),
      empty_bound,
      {},
      mean ? address(outs[1]) : nullptr,
      {address(call.contiguous(GNN_FIELD(epilogue, "row_scale"))),
       operand_of(call, addend, nullptr, call.bytes(), true), address(GNN_FIELD(epilogue, "eps"))}};
  for (size_t k = 0; k < outs.size() && k < kMaxOutputs; ++k) args.out[k] = address(outs[k]);
  if (args.terms.outer > 0 && args.terms.inner > 0) call.run(spmm, args);
}

void call_sddmm(Call& call, py::tuple indices, py::handle mask, py::handle message,
                py::handle backward, py::handle shape, py::handle factor, bool summed,
                py::handle out) {
  const Reader reader{call, indices};
  call.run(sddmm, SddmmArgs{reader.terms(mask, message, backward, shape), reader.rows(factor),
                            summed, checked_count(sizes(out)[0]), address(out)});
}

int64_t call_build_csr(Call& call, py::list indices, py::list bounds, py::handle built,
                       py::handle reports) {
  const auto pieces = [&](py::list list) {
    return [list](size_t i) { return i < list.size() ? py::handle(list[i]) : py::handle(Py_None); };
  };
  const auto work = pieces(GNN_FIELD(built, "work")), rowptr = pieces(GNN_FIELD(built, "rowptr")),
             row = pieces(GNN_FIELD(built, "row")), col = pieces(GNN_FIELD(built, "col")),
             perm = pieces(GNN_FIELD(built, "perm")), checked = pieces(GNN_FIELD(built, "checked")),
             looped = pieces(GNN_FIELD(built, "looped"));
  int64_t ticket;
  BuildCsrArgs args{};
  EdgeCopy& copy = args.copy;
  copy.count = lesser<int>(indices.size(), copy.kMostIndices), copy.edges = length(indices[0]);
  const bool loops = !looped(0).is_none(), copies = loops || !checked(0).is_none();
  const int positions = loops ? length(looped(0)) : copy.edges;
  copy.written = copies ? positions : 0;
  int32_t* unsorted[EdgeCopy::kMostIndices] = {};
  for (int k = 0; k < copy.count; ++k) {
    const py::handle index = copies ? py::handle(indices[k]) : call.contiguous(indices[k]);
    const GivenIndex& given = copy.indices[k] = {address(index),
                                                 element_size(index) == 8,
                                                 strides(index)[0],
                                                 checked_count(bounds[k].cast<int64_t>()),
                                                 address<int32_t>(checked(k)),
                                                 address<int32_t>(looped(k))};
    unsorted[k] = loops ? given.looped : copies ? given.checked : address<int32_t>(index);
  }
  for (int& k = args.count; k < kMostSorts && !rowptr(k).is_none(); ++k) {
    args.sorts[k] = {unsorted[k],
                     address<int32_t>(row(k)),
                     address<int32_t>(perm(k)),
                     col(k).is_none() ? nullptr : unsorted[1 - k],
                     address<int32_t>(col(k)),
                     csr_of(rowptr(k), work(k), positions)};
  }
  args.reports = address<Report>(reports), args.ticket = &ticket;
  call.run(build_csr, args);
  return ticket;
}

int64_t call_join_edges(Call& call, py::handle table, py::handle edges, py::list outs,
                        py::handle reports) {
  int64_t ticket;
  call.run(join_edges, JoinEdgesArgs{address<int32_t>(table), checked_count(sizes(table)[1] - 1),
                                     length(outs[0]), address<int64_t>(call.contiguous(edges)),
                                     address<int32_t>(outs[0]), address<int32_t>(outs[1]),
                                     address<int32_t>(outs[2]), address<Report>(reports), &ticket});
  return ticket;
}

void call_sort(Call& call, py::handle keys, int bits, py::handle sorted, py::handle perm) {
  const int count = length(keys);
  call.run(sort, SortArgs{address(call.contiguous(keys)), element_size(keys) == 8, bits, count,
                          address(sorted), address<int32_t>(perm)});
}

uint64_t call_checksum(Call& call, py::handle tensor) {
  uint64_t result;
  const int64_t bytes = elements(tensor) * element_size(tensor);
  call.run(checksum, ChecksumArgs{address(call.contiguous(tensor)), bytes, &result});
  return result;
}

IndexedRows rows_of(Call& call, py::handle tensor, py::handle index) {
  Axes stride = strides(tensor);
  if (stride[1] != 1) stride = strides(tensor = call.contiguous(tensor));
  return {address(tensor), address<int32_t>(index), checked_count(sizes(tensor)[0]), stride[0]};
}

MatmulProblem problem_of(Call& call, py::handle product, Segments segments) {
  const py::object gather = GNN_FIELD(product, "gather"), given = GNN_FIELD(product, "weight");
  MatmulProblem p;
  p.x = rows_of(call, GNN_FIELD(product, "x"), gather);
  p.y = rows_of(call, GNN_FIELD(product, "y"), GNN_FIELD(product, "scatter"));
  p.segments = segments;
  p.segments.rows = gather.is_none() ? p.x.rows : length(gather);

  py::handle weight = given;
  const Axes size = sizes(weight);
  Axes stride = strides(weight);
  if (stride[-1] != 1 && stride[-2] != 1) stride = strides(weight = call.contiguous(weight));
  p.weight = address(weight);
  p.heads = size.count() == 4 ? checked_count(size[1]) : 1;
  p.k = checked_count(size[-2]);
  p.n = checked_count(size[-1]);
  p.type_stride = size.count() > 2 ? stride[0] : 0;
  p.head_stride = size.count() > 3 ? stride[1] : 0;
  p.k_stride = stride[-2];
  // Torch calls a tensor contiguous whatever the stride of an axis of size 1.
  p.n_stride = p.n == 1 ? 1 : stride[-1];
  p.bias = address(call.contiguous(GNN_FIELD(product, "bias")));
  return p;
}

template <auto kKernel>
void call_matmul(Call& call, bool tf32, py::list products, py::handle ptr,
                 py::handle input_gradient) {
  Segments segments{nullptr, false, 1, 0};
  if (!ptr.is_none()) {
    segments = {address(call.contiguous(ptr)), element_size(ptr) == 8, length(ptr) - 1, 0};
  }
  std::vector<MatmulProblem> problems;
  for (const py::handle product : products) {
    const MatmulProblem p = problem_of(call, product, segments);
    if (p.heads > 0 && p.n > 0) problems.push_back(p);
  }
  const int count = problems.size();
  MatmulArgs args{call.dtype, tf32, problems.data(), count, nullptr};
  MatmulProblem input;
  if (!input_gradient.is_none()) {
    input = problem_of(call, input_gradient, segments);
    if (count != 1 || input.n == 0) throw py::value_error("gnnlayers: needs one weight, not empty");
    args.input_gradient = &input;
  }
  call.run(kKernel, args);
}

// A tensor [batch, rows, columns], or None.
Operand batched_operand_of(Call& call, py::handle tensor, const int32_t* index = nullptr) {
  if (tensor.is_none()) return {};
  const Axes size = sizes(tensor);
  Axes stride = strides(tensor);
  if (stride[2] != 1 || stride[1] > kMostColumns)
    stride = strides(tensor = call.contiguous(tensor));
  const void* data = address(tensor);
  return {data ? data : kNoElements,
          index,
          checked_count(size[1]),
          static_cast<uint32_t>(size[1] > 1 ? stride[1] * element_size(tensor) : 0),
          size[0] > 1 ? stride[0] : 0,
          1};
}

void call_rspmm(Call& call, py::handle step, py::handle arrays, py::handle mask, py::handle given,
                py::handle reads, py::handle out, py::handle addend_gradient) {
  const Axes size = sizes(GNN_FIELD(given, "input"));
  const int batch = checked_count(size[0]), width = checked_count(size[2]);
  if (int64_t{batch} * width > kMostColumns / 8) {
    throw py::value_error("gnnlayers takes at most 2^25 features of a node in an rspmm, got " +
                          std::to_string(int64_t{batch} * width));
  }
  const Reader reader{call, GNN_FIELD(arrays, "indices")};
  const auto indexed = [&](py::handle operand) {
    return batched_operand_of(call, GNN_FIELD(operand, "data"), reader.index_of(operand));
  };
  const RspmmArgs args{named<RspmmStep>(step, kRspmmSteps),
                       call.dtype,
                       named<RelationKind>(GNN_FIELD(given, "combine"), kRelations),
                       named<AggregateKind>(GNN_FIELD(given, "aggregate"), kAggregates),
                       batch,
                       width,
                       csr_of(arrays),
                       index_at(reader.indices, kEdge),
                       address<uint8_t>(call.contiguous(mask)),
                       address(call.contiguous(GNN_FIELD(given, "weight"))),
                       indexed(GNN_FIELD(reads, "first")),
                       indexed(GNN_FIELD(reads, "second")),
                       indexed(GNN_FIELD(reads, "own")),
                       batched_operand_of(call, GNN_FIELD(reads, "addend")),
                       batched_operand_of(call, GNN_FIELD(reads, "upstream")),
                       address<int32_t>(GNN_FIELD(given, "degree")),
                       GNN_FIELD(given, "empty_bound").cast<double>(),
                       address(addend_gradient),
                       address(out)};
  if (args.out) call.run(rspmm, args);
}

// None, or [rows, heads, width], perhaps with the heads side by side. Scalars have a width of 1.
Operand heads_operand_of(Call& call, py::handle tensor, int heads, int width) {
  if (tensor.is_none()) return {};
  const Axes size = sizes(tensor);
  const int64_t bytes = element_size(tensor);
  const auto operand = [&]() -> std::optional<Operand> {
    const Axes stride = strides(tensor);
    const void* data = address(tensor);
    const int64_t row = size[0] > 1 ? stride[0] : 0;
    const int64_t head = heads > 1 ? stride[1] * (size.count() == 2 ? width : 1) : 0;
    const bool aligned = width * bytes % 16 != 0 ||
                         (reinterpret_cast<uintptr_t>(data) | row * bytes | head * bytes) % 16 == 0;
    if (data && (row > kMostColumns || (width > 1 && (stride[-1] != 1 || !aligned)))) return {};
    return Operand{data ? data : kNoElements,          nullptr, checked_count(size[0]),
                   static_cast<uint32_t>(row * bytes), head,    1};
  };
  if (const auto found = operand()) return *found;
  tensor = call.copy(tensor);
  return operand().value();
}

void call_attention(Call& call, py::handle step, py::handle arrays, py::handle mask,
                    py::handle given, uint32_t threshold, double kept_scale, py::dict buffers) {
  const py::object operands = GNN_FIELD(given, "operands"), value = GNN_FIELD(operands, "value");
  const int heads = GNN_FIELD(given, "heads").cast<int>();
  const int64_t width = sizes(value).count() == 2 ? sizes(value)[1] / heads : sizes(value)[2];
  if (heads * width > kMostColumns / 64 || width > kWidestHead) {
    throw py::value_error("gnnlayers attends to at most 2^22 features of a node, got " +
                          std::to_string(heads * width));
  }
  const auto score = named<ScoreKind>(GNN_FIELD(given, "score"), kScores);
  const auto rows = [&](py::handle tensor) { return heads_operand_of(call, tensor, heads, width); };
  const auto scored = [&](py::handle tensor) {
    return heads_operand_of(call, tensor, heads, score == ScoreKind::kAdditive ? 1 : width);
  };
  const auto aligned = [&](py::handle tensor) {
    const void* data = address(call.contiguous(tensor));
    return reinterpret_cast<uintptr_t>(data) % 16 ? address(call.copy(tensor)) : data;
  };
  const auto buffer = [&](PyObject* name) -> py::handle {
    PyObject* found = PyDict_GetItem(buffers.ptr(), name);
    return found ? found : Py_None;
  };
  const py::tuple indices = GNN_FIELD(arrays, "indices");
  call.run(attention, AttentionArgs{named<AttentionStep>(step, kAttentionSteps),
                                    call.dtype,
                                    score,
                                    heads,
                                    static_cast<int>(width),
                                    GNN_FIELD(given, "factor").cast<double>(),
                                    csr_of(arrays),
                                    index_at(indices, kEdge),
                                    index_at(indices, kSource),
                                    address<uint8_t>(call.contiguous(mask)),
                                    rows(value),
                                    scored(GNN_FIELD(operands, "source")),
                                    scored(GNN_FIELD(operands, "target")),
                                    scored(GNN_FIELD(operands, "edge")),
                                    rows(buffer(GNN_NAME("upstream"))),
                                    aligned(buffer(GNN_NAME("att"))),
                                    aligned(buffer(GNN_NAME("bias"))),
                                    address<int64_t>(GNN_FIELD(given, "seed")),
                                    threshold,
                                    kept_scale,
                                    address(buffer(GNN_NAME("out"))),
                                    address(buffer(GNN_NAME("normalizers"))),
                                    address(buffer(GNN_NAME("scalars"))),
                                    address(buffer(GNN_NAME("summaries"))),
                                    address(buffer(GNN_NAME("d_value"))),
                                    address(buffer(GNN_NAME("d_source"))),
                                    address(buffer(GNN_NAME("d_target"))),
                                    address(buffer(GNN_NAME("d_edge"))),
                                    address(buffer(GNN_NAME("d_att"))),
                                    address(buffer(GNN_NAME("saved_sums")))});
}

void call_layer_norm(Call& call, py::handle given, py::handle upstream, int parts, py::handle out,
                     py::handle sums) {
  const Axes size = sizes(out);
  if (size[1] > kWidestNorm) throw py::value_error("gnnlayers: too wide for the norm kernel");
  const auto data = [&](py::handle tensor) { return address(call.contiguous(tensor)); };
  call.run(layer_norm,
           NormArgs{call.dtype, checked_count(size[0]), static_cast<int>(size[1]), parts,
                    GNN_FIELD(given, "eps").cast<double>(), GNN_FIELD(given, "relu").cast<bool>(),
                    data(GNN_FIELD(given, "x")), data(upstream), data(GNN_FIELD(given, "weight")),
                    data(GNN_FIELD(given, "bias")), address(out), address(sums)});
}

SparseMatrix matrix_of(Call& call, py::handle matrix) {
  const py::object rowptr = GNN_FIELD(matrix, "rowptr"), col = GNN_FIELD(matrix, "col");
  return {address<int32_t>(rowptr), address<int32_t>(GNN_FIELD(matrix, "row")),
          address<int32_t>(col),    address(call.contiguous(GNN_FIELD(matrix, "values"))),
          length(rowptr) - 1,       col.is_none() ? 0 : length(col)};
}

void call_spgemm_pattern(Call& call, py::handle a, py::handle b, py::handle c, int width) {
  call.run(spgemm_pattern,
           PatternArgs{matrix_of(call, a), matrix_of(call, b), matrix_of(call, c), width});
}

void call_spgemm(Call& call, py::handle a, py::handle b, py::handle c, int width,
                 py::handle unknown, py::handle arrays) {
  constexpr Name kMatrices[] = {"a", "b", "c"};
  call.run(spgemm, SpgemmArgs{matrix_of(call, a), matrix_of(call, b), matrix_of(call, c), width,
                              call.dtype, named<Unknown>(unknown, kMatrices), csr_of(arrays),
                              index_at(GNN_FIELD(arrays, "indices"), kEdge)});
}

}  // namespace

void bind_kernels(py::module_& module) {
  module.attr("CHUNK") = kChunk;
  module.attr("FINE_CHUNK") = 1 << kFineChunkBits;
  module.attr("REPORT_BYTES") = kReports * sizeof(Report);
  module.def("is_in_range", is_in_range, py::call_guard<py::gil_scoped_release>());
  // A tuple, since making an instance of a bound class would take as long as a small kernel.
  const py::object kernels = py::eval("type('Kernels', (tuple,), {'__slots__': ()})", py::dict());
  module.attr("Kernels") = kernels;
  add_method(kernels, "sort", call_sort);
  add_method(kernels, "checksum", call_checksum);
  add_method(kernels, "build_csr", call_build_csr);
  add_method(kernels, "join_edges", call_join_edges);
  add_method(kernels, "spmm", call_spmm);
  add_method(kernels, "sddmm", call_sddmm);
  add_method(kernels, "attention", call_attention);
  add_method(kernels, "rspmm", call_rspmm);
  add_method(kernels, "layer_norm", call_layer_norm);
  add_method(kernels, "segment_matmul", call_matmul<segment_matmul>);
  add_method(kernels, "weight_gradient", call_matmul<weight_gradient>);
  add_method(kernels, "spgemm_pattern", call_spgemm_pattern);
  add_method(kernels, "spgemm", call_spgemm);
  bind_batches(kernels);
  bind_live_rows(kernels);
  bind_sampling(kernels);
}

}  // namespace gnnlayers
