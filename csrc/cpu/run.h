// Evaluates narrow messages, for SpMM and SDDMM. It gathers a run of edges an operand at a time. So
// it asks what the message consists of once for the run, and its arithmetic fills whole vectors.
// Wide ones go edge by edge (messages.h), which overlaps their arithmetic with the next rows' wait.
#pragma once

#include "cpu/messages.h"

namespace gnnlayers::cpu::GNN_ISA {

// Its calls for each run cost nothing, and spare compiling their loops for each caller.
template <class T>
class Run {
 public:
  using A = Accumulator<T>;
  static constexpr int kLanes = kVectorBytes / sizeof(A);
  static constexpr int kMostEdges = 128, kElements = 512;  // which stay in the first cache

  // Edge i's message is weights[i] times its row of the values, if it counts. The rows lie end to
  // end, and a whole vector can be read from any element on.
  alignas(64) A values[kElements + kLanes] = {}, weights[kMostEdges];
  bool counts[kMostEdges];

  Run(const EdgeTerms& terms, int positions)
      : terms_(terms), positions_(positions), width_(terms.inner) {}

  int most_edges() const { return lesser(kMostEdges, kElements / width_); }

  // Of the positions [first, first + count).
  __attribute__((noinline)) void read(int first, int count, int outer) {
    first_ = first, count_ = count, outer_ = outer;
    std::memset(counts, true, count);
    for (int i = 0; terms_.mask.data && i < count; ++i) counts[i] = terms_.keeps(first + i);
    evaluate(terms_.message, values, weights);
    has_weights_ = terms_.message.weight.data;
    if (terms_.backward.present()) apply(terms_.backward);
  }

  // Leaves the whole message in the values.
  void weigh() {
    if (has_weights_) scale(values, weights), fill(weights, count_, A(1));
    has_weights_ = false;
  }

  // The same, rounded to the elements' type.
  void round() { weigh(), round_to<T>(values, count_ * width_); }

  __attribute__((noinline, flatten)) void multiply(const Operand& factor) {
    gather<T>(factor, width_, rhs_);
    for_each_element([this](int i) { values[i] *= rhs_[i]; });
  }

 private:
  template <class Body>
  GNN_INLINE void for_each_element(Body body) const {
    const int elements = count_ * width_;
#pragma omp simd
    for (int i = 0; i < elements; ++i) body(i);
  }

  // An absent operand gives ones, and a row that does not exist drops its edge.
  template <class E>
  __attribute__((noinline, flatten)) void gather(const Operand operand, int width, A* rows) {
    constexpr int kLookAhead = 16;
    const int first = first_, count = count_, outer = outer_, last = positions_ - 1;
    const auto for_each_row = [&](int columns, auto copy) {
      for (int i = 0; i < count; ++i) {
        if (operand.index && columns > 4) {
          const int later = operand.index[lesser(first + i + kLookAhead, last)];
          prefetch(operand.at<E>(later, outer, 0), columns);
        }
        if (const int row = operand.row(first + i); row >= 0) {
          copy(operand.at<E>(row, outer, 0), rows + i * width);
        } else {
          counts[i] = false, fill(rows + i * width, width, A(0));
        }
      }
    };
    if (!operand.data) {
      fill(rows, count * width, A(1));
    } else if (width == 1) {
      for_each_row(1, [](const E* from, A* to) { *to = static_cast<A>(*from); });
    } else if (operand.inner_stride == 0) {
      for_each_row(1, [=](const E* from, A* to) { fill(to, width, static_cast<A>(*from)); });
    } else {
      with_widest_lane<A>(width, [&](auto lane) {
        for_each_row(width, [=](const E* from, A* to) { lane.copy_row(from, width, to); });
      });
    }
  }

  __attribute__((noinline, flatten)) void scale(A* rows, const A* factors) const {
    if (width_ == 1) return for_each_element([=](int i) { rows[i] *= factors[i]; });
    for (int i = 0, width = width_; i < count_; ++i, rows += width) {
#pragma omp simd
      for (int column = 0; column < width; ++column) rows[column] *= factors[i];
    }
  }

  __attribute__((noinline, flatten)) void evaluate(const Message& message, A* lhs, A* weight) {
    gather<T>(message.lhs, width_, lhs), gather<A>(message.weight, 1, weight);
    if (message.combine == CombineKind::kCopy) return;
    gather<T>(message.rhs, width_, rhs_);
    combine(message.combine, lhs, rhs_, count_ * width_, lhs);
  }

  __attribute__((noinline, flatten)) void apply(const BackwardMask& backward) {
    const Message& forward = backward.message;
    weigh();
    if (backward.derivative != Derivative::kNone) {
      gather<T>(forward.lhs, width_, lhs_), gather<T>(forward.rhs, width_, rhs_);
      derive(backward, A(1), values, lhs_, rhs_, count_ * width_, values);
    }
    if (!backward.extreme.data) return;
    A factors[kMostEdges], *rivals = lhs_, *extremes = rhs_;
    evaluate(forward, rivals, factors);
    if (forward.weight.data) scale(rivals, factors);
    round_to<T>(rivals, count_ * width_), gather<T>(backward.extreme, width_, extremes);
    for_each_element(
        [&](int i) { values[i] = is_extreme(rivals[i], extremes[i]) ? values[i] : 0; });
  }

  const EdgeTerms& terms_;
  const int positions_, width_;
  int first_, count_, outer_;
  bool has_weights_;
  alignas(64) A lhs_[kElements], rhs_[kElements];
};

}  // namespace gnnlayers::cpu::GNN_ISA
