// Evaluates the edges' messages for SpMM and SDDMM, each lane its Span of them. Reading is
// collective: the whole warp has to take part.
#pragma once

#include "common/messages.h"
#include "cuda/row_loop.cuh"
#include "cuda/spans.cuh"

namespace gnnlayers::cuda {

// Any combine, chosen at run time. Only the ones that layers spend their time in get own kernels.
struct AnyCombine {};

// A lane's columns of an operand. These kernels are bound by their instructions, so finding a row
// has to be a single multiply-add.
template <class T, class Span>
class Cursor {
 public:
  __device__ Cursor(const Operand& operand, int outer, int inner, Span span)
      : start_(Lane<T, 1>::pinned(reinterpret_cast<const char*>(operand.at<T>(0, outer, inner)))),
        span_(span) {}

  __device__ Cursor(const Operand& operand, Column<Span> column)
      : Cursor(operand, column.outer, column.inner, column.span) {}

  template <bool kMayStream = false>
  __device__ Pack<T, Span::kWidth> load(const Operand& operand, int row) const {
    const uint64_t offset = uint64_t{static_cast<uint32_t>(row)} * operand.row_bytes;
    return span_.read(reinterpret_cast<const T*>(start_ + offset), operand.inner_stride,
                      kMayStream && operand.streamed);
  }

 private:
  const char* start_;
  Span span_;
};

__device__ inline int unchecked_row(const Operand& operand, int position) {
  return operand.index ? __ldcs(operand.index + position) : position;
}

__device__ inline bool has_row(const Operand& operand, int row) {
  return is_below(row, operand.rows);
}

// What a kernel is compiled to take. Leaving the rest out frees registers for more resident warps.
enum class Extras {
  kNone,
  kWeights,  // that all columns share
  kAll,      // any weights, and a mask
};

// One message of N edges.
template <class T, class Span, class Combine, Extras kExtras, int N>
struct MessageReader {
  using A = Accumulator<T>;
  static constexpr int V = Span::kWidth;
  static constexpr bool kBinary = !std::is_same_v<Combine, Copy>;

  struct Rows {
    int lhs = -1, rhs = -1, weight = -1;
    A shared_weight = 1;  // if all columns have the same

    __device__ void fetch(const Message& message, int position) {
      lhs = unchecked_row(message.lhs, position);
      if constexpr (kBinary) rhs = unchecked_row(message.rhs, position);
      if constexpr (kExtras != Extras::kNone) weight = unchecked_row(message.weight, position);
    }

    __device__ bool check(const Message& message) {
      const bool found = has_row(message.lhs, lhs) & (!kBinary || has_row(message.rhs, rhs));
      if constexpr (kExtras == Extras::kNone) return found;
      const bool weighed = has_row(message.weight, weight);
      if (weighed && message.weight.data) {
        const A* from = message.weight.at<A>(weight, 0, 0);
        shared_weight = message.weight.index ? __ldg(from) : __ldcs(from);
      }
      return found & weighed;
    }
  };

  struct Values {
    Pack<T, V> lhs[N], rhs[N];
    A weight[N];

    __device__ Pack<A, V> unweighted(const Message& message, int e) const {
      Pack<A, V> values;
      const auto apply = [&](auto combine) {
#pragma unroll
        for (int v = 0; v < V; ++v) {
          values.at[v] = combine.of(static_cast<A>(lhs[e].at[v]), static_cast<A>(rhs[e].at[v]));
        }
      };
      if constexpr (std::is_same_v<Combine, AnyCombine>) {
        dispatch_combine(message.combine, apply);
      } else {
        apply(Combine{});
      }
      return values;
    }
  };

  Cursor<T, Span> lhs, rhs;
  int outer;

  __device__ MessageReader(const Message& message, Column<Span> column)
      : lhs(message.lhs, column), rhs(message.rhs, column), outer(column.outer) {}

  __device__ void load(const Message& message, const Rows& rows, Finders finders, int e,
                       int lhs_row, bool counts, Values& values) const {
    if (counts) values.lhs[e] = lhs.template load<kBinary>(message.lhs, lhs_row);
    if constexpr (kBinary) {
      const int row = finders.get(e, rows.rhs);
      if (counts && message.rhs.data) values.rhs[e] = rhs.load(message.rhs, row);
    }
  }

  __device__ void weigh(const Message& message, const Rows& rows, Finders finders,
                        const bool (&counts)[N], Values& values) const {
    if (kExtras != Extras::kAll || message.weight.outer_stride == 0) {
#pragma unroll
      for (int e = 0; e < N; ++e) {
        values.weight[e] = kExtras == Extras::kNone ? 1 : finders.get(e, rows.shared_weight);
      }
      return;
    }
    const Cursor<A, Packed<1>> weight(message.weight, outer, 0, {});
#pragma unroll
    for (int e = 0; e < N; ++e) {
      const int row = finders.get(e, rows.weight);
      if (counts[e]) values.weight[e] = weight.load(message.weight, row).at[0];
    }
  }
};

// A backward mask's message is read for each edge, or is a copy of the target's own features, which
// is read once.
enum class Masking { kNone, kPerEdge, kPerRow };

// A message behind the mask and the backward mask, N edges at a time.
template <class T, class SpanType, class Combine, Masking kMasking, Extras kExtras = Extras::kAll,
          int N = kMasking == Masking::kPerEdge ? 2 : 4>
class EdgeReader {
 public:
  using Element = T;
  using Span = SpanType;
  using A = Accumulator<T>;
  using Shallow = EdgeReader<T, Span, Combine, kMasking, kExtras, 2>;
  template <Extras kFewer>
  using With = EdgeReader<T, Span, Combine, kMasking, kFewer, N>;
  static constexpr int kWidth = Span::kWidth, kInFlight = N;
  static constexpr bool kMasked = kMasking != Masking::kNone,
                        kRivals = kMasking == Masking::kPerEdge;
  static constexpr bool kCopies = std::is_same_v<Combine, Copy>;
  static constexpr bool kPlain = kExtras == Extras::kNone;
  static constexpr int kOperands = (kCopies ? 1 : 2) * (1 + kRivals) + kMasked;

 private:
  static constexpr int V = kWidth;
  using Reader = MessageReader<T, Span, Combine, kExtras, kInFlight>;

 public:
  // As `row_loop` takes them. Until `fetch`, an edge that counts for nothing.
  struct Rows {
    typename Reader::Rows message, rival;
    int extreme = -1, mask = -1;

    __device__ void fetch(const EdgeTerms& terms, int position) {
      message.fetch(terms.message, position);
      if constexpr (kExtras == Extras::kAll) mask = unchecked_row(terms.mask, position);
      if constexpr (kRivals) rival.fetch(terms.backward.message, position);
      if constexpr (kMasked) extreme = unchecked_row(terms.backward.extreme, position);
    }

    __device__ void check(const EdgeTerms& terms, bool counts = true) {
      counts &= message.check(terms.message);
      if constexpr (kRivals) counts &= rival.check(terms.backward.message);
      if constexpr (kMasked) counts &= has_row(terms.backward.extreme, extreme);
      if (kExtras == Extras::kAll && terms.mask.data) {
        counts &= has_row(terms.mask, mask) && __ldg(terms.mask.at<uint8_t>(mask, 0, 0));
      }
      if (!counts) message.lhs = -1;
    }
  };

  struct Values {
    bool counts[kInFlight];
    typename Reader::Values message, rival;
    Pack<T, V> extreme[kInFlight];

    // Calls use(v, weight, value) for each column of an edge that counts.
    template <class Use>
    __device__ void evaluate(const EdgeTerms& terms, int e, Use use) const {
      Pack<A, V> values = message.unweighted(terms.message, e);
      if constexpr (kMasked) apply(terms.backward, e, values);
#pragma unroll
      for (int v = 0; v < V; ++v) use(v, kMasked ? A(1) : message.weight[e], values.at[v]);
    }

    // Leaves the weighted values behind the backward mask. Copies come here only with an extreme.
    __device__ void apply(const BackwardMask& backward, int e, Pack<A, V>& values) const {
#pragma unroll
      for (A& value : values.at) value *= message.weight[e];
      if constexpr (!kCopies) {
        if (backward.derivative != Derivative::kNone) {
          backward.dispatch_derivative([&](auto derive) {
#pragma unroll
            for (int v = 0; v < V; ++v) {
              values.at[v] = derive(values.at[v], static_cast<A>(rival.lhs[e].at[v]),
                                    static_cast<A>(rival.rhs[e].at[v]));
            }
          });
        }
        if (!backward.extreme.data) return;
      }
      const Pack<A, V> rivals = rival.unweighted(backward.message, e);
#pragma unroll
      for (int v = 0; v < V; ++v) {
        const A stored = static_cast<A>(extreme[e].at[v]);
        if (!BackwardMask::ties<T>(rival.weight[e] * rivals.at[v], stored)) values.at[v] = 0;
      }
    }
  };

  __device__ EdgeReader(const EdgeTerms& terms, Column<Span> column, int row = -1)
      : message_(terms.message, column),
        rival_(terms.backward.message, column),
        extreme_(terms.backward.extreme, column) {
    const Operand& own = terms.backward.message.lhs;
    if (kMasking == Masking::kPerRow && has_row(own, row)) own_ = rival_.lhs.load(own, row);
  }

  __device__ Values read(const EdgeTerms& terms, const Rows& rows, Finders finders) const {
    const BackwardMask& backward = terms.backward;
    Values values;
#pragma unroll
    for (int e = 0; e < kInFlight; ++e) {
      const int row = finders.get(e, rows.message.lhs);
      const bool counts = values.counts[e] = row >= 0;
      message_.load(terms.message, rows.message, finders, e, row, counts, values.message);
      if constexpr (kMasked) {
        if constexpr (kRivals) {
          const int rival = finders.get(e, rows.rival.lhs);
          rival_.load(backward.message, rows.rival, finders, e, rival, counts, values.rival);
        } else {
          values.rival.lhs[e] = own_, values.rival.weight[e] = 1;
        }
        const int extreme = finders.get(e, rows.extreme);
        if (counts && (kCopies || backward.extreme.data)) {
          values.extreme[e] = extreme_.load(backward.extreme, extreme);
        }
      }
    }
    // Last, so that the loads above do not wait for the finders' weights.
    message_.weigh(terms.message, rows.message, finders, values.counts, values.message);
    if constexpr (kRivals) {
      rival_.weigh(backward.message, rows.rival, finders, values.counts, values.rival);
    }
    return values;
  }

 private:
  Reader message_, rival_;
  Cursor<T, Span> extreme_;
  Pack<T, V> own_;
};

// How many blocks of kThreads a multiprocessor is to hold, when a lane keeps so many bytes beside
// its reader. Short runs of edges are bound by latency, which only more resident warps hide; but a
// spilled index is waited for at once. The estimate is fitted to the compiler's reports.
template <class Reader>
constexpr int resident_blocks_for(int bytes) {
  constexpr bool kPacked = Reader::Span::kPacked;
  constexpr bool kOne = Reader::kWidth == 1;
  constexpr int kPack = kOne ? divide_up(sizeof(typename Reader::Element), 4) : 4;  // registers
  const bool wide = sizeof(typename Reader::A) == 8 || Reader::kWidth == 8;
  const int registers = (wide ? 50 : 36) + 4 * !Reader::kCopies + 8 * Reader::kMasked +
                        Reader::kOperands * (Reader::kInFlight * kPack + 2) + bytes / 4 +
                        8 * !(kPacked || kOne) - 10 * Reader::kPlain;
  return lesser(registers <= 48   ? 5
                : registers <= 64 ? 4
                : registers <= 80 ? 3
                                  : 2,
                kMostResident / kThreads);
}

}  // namespace gnnlayers::cuda
