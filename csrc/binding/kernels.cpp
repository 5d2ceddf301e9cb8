// Turns tensors into the kernels' argument structs, and copies those whose strides a kernel cannot
// take. gnnlayers/_backend/kernels.py says what each argument is.
#include "binding/kernels.h"

#include <optional>
#include <string_view>

#include "binding/tensors.h"

namespace gnnlayers {
namespace {

using Name = std::string_view;

constexpr Name kCombines[] = {"copy", "add", "sub", "mul", "div", "rectify", "decay"};
constexpr Name kReducers[] = {"sum",         "min",     "max",    "counted min",
                              "counted max", "moments", "softmax"};
constexpr Name kRelateSteps[] = {"aggregate", "gradient", "weight gradient"};
constexpr Name kRelations[] = {"add", "mul", "rotate"};
constexpr Name kAggregates[] = {"sum", "mean", "min", "max", "pna"};
constexpr Name kAttendSteps[] = {"forward", "target gradient", "source gradient"};
constexpr Name kScores[] = {"additive", "gatv2", "dot"};

// A tensor without elements has no address, but null means absent.
const void* const kNoElements = reinterpret_cast<void*>(16);

// The enumerator whose place in `names` has this name.
template <class Enum, size_t kCount>
Enum named(Name name, const Name (&names)[kCount]) {
  for (size_t i = 0; i < kCount; ++i) {
    if (names[i] == name) return static_cast<Enum>(i);
  }
  throw py::value_error("gnnlayers: no kernel for '" + std::string(name) + "'");
}

Grouping grouping_of(int positions, py::handle offsets, py::handle work) {
  const Grouping result{address<int32_t>(offsets), address<WorkItem>(work), length(offsets) - 1,
                        positions};
  checked_count(result.chunks());
  return result;
}

// `grouping` is (the number of positions, offsets, work).
Grouping grouping_of(const py::tuple& grouping) {
  return grouping_of(checked_count(grouping[0].cast<int64_t>()), grouping[1], grouping[2]);
}

// `read` is None or (tensor, index), with elements of so many bytes. A weight or a mask has no
// inner axis, and an axis of size 1 broadcasts.
Operand operand_of(Call& call, py::handle read, int bytes, bool has_inner = true) {
  if (read.is_none()) return {};
  const auto pair = read.cast<py::tuple>();
  py::handle tensor = pair[0];
  const Axes size = sizes(tensor);
  const bool has_outer = size.count() > 1 + has_inner && size[1] > 1, has_rows = size[0] > 1;
  has_inner = has_inner && size[-1] > 1;
  Axes stride = strides(tensor);
  if ((has_inner && stride[-1] > 1) || (has_rows && stride[0] > kMostColumns)) {
    stride = strides(tensor = call.contiguous(tensor));
  }
  const void* data = address(tensor);
  return {data ? data : kNoElements, address<int32_t>(pair[1]),
          checked_count(size[0]),    static_cast<uint32_t>(has_rows ? stride[0] * bytes : 0),
          has_outer ? stride[1] : 0, has_inner ? stride[-1] : 0};
}

constexpr int kBytes[] = {2, 2, 4, 8};  // of each DType

EdgeTerms terms_of(Call& call, int dtype, const py::tuple& terms) {
  const Axes shape{py::tuple(terms[4])};
  const int outer = shape.count() == 2 ? checked_count(shape[0]) : 1;
  const int inner = checked_count(shape[-1]), bytes = kBytes[dtype];
  if (int64_t{outer} * inner > kMostColumns) {
    throw py::value_error("gnnlayers takes at most 2^28 elements in a row, got " +
                          std::to_string(int64_t{outer} * inner));
  }
  const auto reads = terms[0].cast<py::list>();
  const auto message = [&](int first, py::handle combine) {
    return Message{named<CombineKind>(combine.cast<Name>(), kCombines),
                   operand_of(call, reads[first], bytes), operand_of(call, reads[first + 1], bytes),
                   operand_of(call, reads[first + 2], greater(bytes, 4), false)};
  };
  return {static_cast<DType>(dtype),
          outer,
          inner,
          message(0, terms[1]),
          reads.size() > 4 ? Gate{message(4, terms[2]), operand_of(call, reads[7], bytes)} : Gate{},
          operand_of(call, terms[3], 1, false)};
}

IndexedRows rows_of(Call& call, py::handle tensor, py::handle index) {
  Axes stride = strides(tensor);
  if (stride[1] != 1) stride = strides(tensor = call.contiguous(tensor));
  return {address(tensor), address<int32_t>(index), checked_count(sizes(tensor)[0]), stride[0]};
}

MatmulProblem problem_of(Call& call, const py::tuple& product, Segments segments) {
  MatmulProblem p;
  p.x = rows_of(call, product[0], product[1]);
  p.y = rows_of(call, product[2], product[3]);
  p.segments = segments;
  p.segments.rows = product[1].is_none() ? p.x.rows : length(product[1]);

  py::handle weight = product[4];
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
  p.bias = address(call.contiguous(product[5]));
  return p;
}

template <auto kKernel>
void call_matmul(py::tuple where, int dtype, bool tf32, py::list products, py::handle ptr,
                 py::handle input_gradient) {
  Call call(where);
  Segments segments{nullptr, false, 1, 0};
  if (!ptr.is_none()) {
    segments = {address(call.contiguous(ptr)), element_size(ptr) == 8, length(ptr) - 1, 0};
  }
  std::vector<MatmulProblem> problems;
  for (const py::handle product : products) {
    const MatmulProblem p = problem_of(call, product.cast<py::tuple>(), segments);
    if (p.heads > 0 && p.n > 0) problems.push_back(p);
  }
  const int count = problems.size();
  MatmulArgs args{static_cast<DType>(dtype), tf32, problems.data(), count, nullptr};
  MatmulProblem input;
  if (!input_gradient.is_none()) {
    input = problem_of(call, input_gradient.cast<py::tuple>(), segments);
    if (count != 1 || input.n == 0) throw py::value_error("gnnlayers: needs one weight, not empty");
    args.input_gradient = &input;
  }
  call.run(kKernel, args);
}

void call_sort(py::tuple where, py::handle keys, int bits, py::handle sorted, py::handle order) {
  Call call(where);
  const int count = length(keys);
  call.run(sort, SortArgs{address(call.contiguous(keys)), element_size(keys) == 8, bits, count,
                          address(sorted), address<int32_t>(order)});
}

// A side is (index, keys, order, other, sorted other, offsets, work).
void call_group(py::tuple where, py::list sides) {
  Call call(where);
  GroupArgs args{};
  for (const py::handle given : sides) {
    const auto side = given.cast<py::tuple>();
    const auto at = [&](int i) { return address<int32_t>(side[i]); };
    const auto read = [&](int i) { return address<int32_t>(call.contiguous(side[i])); };
    if (args.count == kMostSides) throw py::value_error("gnnlayers: too many sides to group");
    args.sides[args.count++] = {read(0), at(1), at(2),
                                read(3), at(4), grouping_of(length(side[0]), side[5], side[6])};
  }
  call.run(group, args);
}

// The rows of `copy` get those of the vectors and matrices in `indices`.
py::list call_copy_indices(py::tuple where, py::list indices, py::handle copy) {
  Call call(where);
  unsigned ends[CopyArgs::kMostIndices] = {};
  CopyArgs args{{}, 0, checked_count(sizes(copy)[1]), ends};
  int32_t* to = address<int32_t>(copy);
  for (const py::handle index : indices) {
    const Axes stride = strides(index);
    const int64_t bytes = element_size(index), rows = stride.count() == 2 ? sizes(index)[0] : 1;
    const char* first = address<char>(index);
    for (int row = 0; row < rows; ++row, to += args.length) {
      if (args.count == args.kMostIndices) throw py::value_error("gnnlayers: too many indices");
      args.indices[args.count++] = {first + row * stride[0] * bytes, bytes == 8, stride[-1], to};
    }
  }
  call.run(copy_indices, args);
  py::list result;
  for (int i = 0; i < args.count; ++i) result.append(ends[i]);
  return result;
}

uint64_t call_checksum(py::tuple where, py::handle tensor) {
  Call call(where);
  uint64_t result;
  const int64_t bytes = elements(tensor) * element_size(tensor);
  call.run(checksum, ChecksumArgs{address(call.contiguous(tensor)), bytes, &result});
  return result;
}

void call_add_loops(py::tuple where, py::handle source, py::handle target, py::handle new_source,
                    py::handle new_target) {
  Call call(where);
  call.run(add_loops,
           LoopArgs{address<int32_t>(call.contiguous(source)),
                    address<int32_t>(call.contiguous(target)), address<int32_t>(new_source),
                    address<int32_t>(new_target), length(source), length(new_source)});
}

void call_reduce(py::tuple where, int dtype, py::tuple terms, Name reducer, py::tuple grouping,
                 double empty_bound, py::list outs, py::handle scale, py::handle start,
                 py::handle epsilon) {
  Call call(where);
  const bool mean = reducer == "mean";
  ReduceArgs args{terms_of(call, dtype, terms),
                  mean ? ReducerKind::kSum : named<ReducerKind>(reducer, kReducers),
                  grouping_of(grouping),
                  address<int32_t>(grouping[3]),
                  empty_bound,
                  {},
                  mean ? address(outs[1]) : nullptr,
                  address(call.contiguous(scale)),
                  operand_of(call, start, kBytes[dtype]),
                  address(epsilon)};
  for (size_t k = 0; k < outs.size() && k < kMaxOutputs; ++k) args.out[k] = address(outs[k]);
  if (args.terms.outer > 0 && args.terms.inner > 0) call.run(reduce, args);
}

void call_map(py::tuple where, int dtype, py::tuple terms, bool summed, py::handle out) {
  Call call(where);
  const MapArgs args{terms_of(call, dtype, terms),
                     operand_of(call, terms[0].cast<py::list>()[3], kBytes[dtype]), summed,
                     checked_count(sizes(out)[0]), address(out)};
  call.run(map, args);
}

// `read` is None or (tensor [batch, rows, columns], index).
Operand batched_operand_of(Call& call, py::handle read) {
  if (read.is_none()) return {};
  const auto pair = read.cast<py::tuple>();
  py::handle tensor = pair[0];
  const Axes size = sizes(tensor);
  Axes stride = strides(tensor);
  if (stride[2] != 1 || stride[1] > kMostColumns)
    stride = strides(tensor = call.contiguous(tensor));
  const void* data = address(tensor);
  return {data ? data : kNoElements,
          address<int32_t>(pair[1]),
          checked_count(size[1]),
          static_cast<uint32_t>(size[1] > 1 ? stride[1] * element_size(tensor) : 0),
          size[0] > 1 ? stride[0] : 0,
          1};
}

// `kind` is (step, relation, aggregate, batch, width), and `edges` (order, mask, weight).
void call_relate(py::tuple where, int dtype, py::tuple kind, py::tuple grouping, py::tuple edges,
                 py::list reads, py::handle degree, double empty_bound, py::handle out,
                 py::handle start_gradient) {
  Call call(where);
  const int batch = checked_count(kind[3].cast<int64_t>()),
            width = checked_count(kind[4].cast<int64_t>());
  if (int64_t{batch} * width > kMostColumns / 8) {
    throw py::value_error("gnnlayers relates at most 2^25 features of a node, got " +
                          std::to_string(int64_t{batch} * width));
  }
  const RelateArgs args{named<RelateStep>(kind[0].cast<Name>(), kRelateSteps),
                        static_cast<DType>(dtype),
                        named<RelationKind>(kind[1].cast<Name>(), kRelations),
                        named<AggregateKind>(kind[2].cast<Name>(), kAggregates),
                        batch,
                        width,
                        grouping_of(grouping),
                        address<int32_t>(edges[0]),
                        address<uint8_t>(call.contiguous(edges[1])),
                        address(call.contiguous(edges[2])),
                        batched_operand_of(call, reads[0]),
                        batched_operand_of(call, reads[1]),
                        batched_operand_of(call, reads[2]),
                        batched_operand_of(call, reads[3]),
                        batched_operand_of(call, reads[4]),
                        address<int32_t>(degree),
                        empty_bound,
                        address(start_gradient),
                        address(out)};
  if (args.out) call.run(relate, args);
}

// None, rows [rows, heads, width] on 16-byte boundaries, or scalars [rows, heads[, 1]].
Operand heads_operand_of(Call& call, py::handle tensor) {
  if (tensor.is_none()) return {};
  const Axes size = sizes(tensor);
  const int64_t bytes = element_size(tensor);
  const bool has_columns = size.count() == 3 && size[2] > 1;
  const auto operand = [&]() -> std::optional<Operand> {
    const Axes stride = strides(tensor);
    const void* data = address(tensor);
    const int64_t row = size[0] > 1 ? stride[0] : 0, head = size[1] > 1 ? stride[1] : 0;
    const bool aligned = (reinterpret_cast<uintptr_t>(data) | row * bytes | head * bytes) % 16 == 0;
    if (data && (row > kMostColumns || (has_columns && (stride[2] != 1 || !aligned)))) return {};
    return Operand{data ? data : kNoElements,          nullptr, checked_count(size[0]),
                   static_cast<uint32_t>(row * bytes), head,    1};
  };
  if (const auto found = operand()) return *found;
  tensor = call.copy(tensor);
  return operand().value();
}

// `kind` is (step, score, factor), `edges` (order, neighbour, mask), and `dropout` (seed,
// threshold, scale). `values` and `outs` are in the order of AttendArgs.
void call_attend(py::tuple where, int dtype, py::tuple kind, py::tuple grouping, py::tuple edges,
                 py::list values, py::tuple dropout, py::list outs) {
  Call call(where);
  const Axes size = sizes(values[0]);
  if (size[1] * size[2] > kMostColumns / 64 || size[2] > kWidestHead) {
    throw py::value_error("gnnlayers attends to at most 2^22 features of a node, got " +
                          std::to_string(size[1] * size[2]));
  }
  const auto operand = [&](int i) { return heads_operand_of(call, values[i]); };
  const auto aligned = [&](int i) {
    const void* data = address(call.contiguous(values[i]));
    return reinterpret_cast<uintptr_t>(data) % 16 ? address(call.copy(values[i])) : data;
  };
  call.run(attend, AttendArgs{named<AttendStep>(kind[0].cast<Name>(), kAttendSteps),
                              static_cast<DType>(dtype),
                              named<ScoreKind>(kind[1].cast<Name>(), kScores),
                              static_cast<int>(size[1]),
                              static_cast<int>(size[2]),
                              kind[2].cast<double>(),
                              grouping_of(grouping),
                              address<int32_t>(edges[0]),
                              address<int32_t>(edges[1]),
                              address<uint8_t>(call.contiguous(edges[2])),
                              operand(0),
                              operand(1),
                              operand(2),
                              operand(3),
                              operand(4),
                              aligned(5),
                              aligned(6),
                              address<int64_t>(dropout[0]),
                              dropout[1].cast<uint32_t>(),
                              dropout[2].cast<double>(),
                              address(outs[0]),
                              address(outs[1]),
                              address(outs[2]),
                              address(outs[3]),
                              address(outs[4]),
                              address(outs[5]),
                              address(outs[6]),
                              address(outs[7]),
                              address(outs[8]),
                              address(outs[9])});
}

void call_normalise(py::tuple where, int dtype, py::list values, py::handle upstream,
                    double epsilon, bool rectifies, int parts, py::handle out, py::handle sums) {
  Call call(where);
  const Axes size = sizes(out);
  if (size[1] > kWidestNorm) throw py::value_error("gnnlayers: too wide for the norm kernel");
  const auto data = [&](py::handle tensor) { return address(call.contiguous(tensor)); };
  call.run(normalise,
           NormArgs{static_cast<DType>(dtype), checked_count(size[0]), static_cast<int>(size[1]),
                    parts, epsilon, rectifies, data(values[0]), data(upstream), data(values[1]),
                    data(values[2]), address(out), address(sums)});
}

// `matrix` is (offsets, rows, columns, values), of which the last three may be None.
SparseMatrix matrix_of(Call& call, const py::tuple& matrix) {
  return {address<int32_t>(matrix[0]), address<int32_t>(matrix[1]),
          address<int32_t>(matrix[2]), address(call.contiguous(matrix[3])),
          length(matrix[0]) - 1,       matrix[2].is_none() ? 0 : length(matrix[2])};
}

void call_product_pattern(py::tuple where, py::tuple a, py::tuple b, py::tuple c, int width) {
  Call call(where);
  call.run(product_pattern,
           PatternArgs{matrix_of(call, a), matrix_of(call, b), matrix_of(call, c), width});
}

void call_sparse_product(py::tuple where, int dtype, py::tuple a, py::tuple b, py::tuple c,
                         int width, int unknown, py::tuple grouping, py::handle order) {
  Call call(where);
  call.run(sparse_product,
           SparseProductArgs{matrix_of(call, a), matrix_of(call, b), matrix_of(call, c), width,
                             static_cast<DType>(dtype), static_cast<Unknown>(unknown),
                             grouping_of(grouping), address<int32_t>(order)});
}

}  // namespace

void bind_kernels(py::module_& module) {
  module.attr("CHUNK") = kChunk;
  module.def("sort", call_sort);
  module.def("group", call_group);
  module.def("copy_indices", call_copy_indices);
  module.def("checksum", call_checksum);
  module.def("add_loops", call_add_loops);
  module.def("reduce", call_reduce);
  module.def("map", call_map);
  module.def("attend", call_attend);
  module.def("relate", call_relate);
  module.def("normalise", call_normalise);
  module.def("typed_matmul", call_matmul<typed_matmul>);
  module.def("weight_gradient", call_matmul<weight_gradient>);
  module.def("product_pattern", call_product_pattern);
  module.def("sparse_product", call_sparse_product);
}

}  // namespace gnnlayers
