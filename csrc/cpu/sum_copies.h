// SpMM's case that layers spend their time in: a weighted sum of rows. A few words of
// columns at a time, it stays in registers.
#pragma once

#include "common/messages.h"
#include "cpu/lanes.h"

namespace gnnlayers::cpu::GNN_ISA {

inline bool sums_copies(const SpmmArgs& args) {
  const EdgeTerms& terms = args.terms;
  const auto runs_along = [&](const Operand& rows) {
    return !rows.data || rows.inner_stride || terms.inner == 1;
  };
  return args.reducer == ReducerKind::kSum && terms.message.combine == CombineKind::kCopy &&
         !terms.backward.present() && runs_along(terms.message.lhs) &&
         runs_along(args.epilogue.addend);
}

// Words [first_word, first_word + N) of the rows. The last word of an outer index ends where that
// does, so it may repeat columns of the one before.
template <class T, class Lane, int N>
__attribute__((flatten)) void sum_words(const SpmmArgs& args, int first, int last, int first_word) {
  using A = Accumulator<T>;
  using Word = typename Lane::Word;
  constexpr int kColumns = Lane::kColumns, kLookAhead = N > 2 ? 8 : 16;
  const EdgeTerms terms = args.terms;
  const Operand &lhs = terms.message.lhs, &weight = terms.message.weight;
  const int in_line = divide_up(terms.inner, kColumns), positions = args.csr.positions;
  const A factor = args.epilogue.addend_factor<T>();
  int64_t from[N], by[N], to[N];
  for (int i = 0; i < N; ++i) {
    const int word = lesser(first_word + i, terms.outer * in_line - 1), outer = word / in_line;
    const int inner = lesser(word % in_line * kColumns, terms.inner - kColumns);
    from[i] = outer * lhs.outer_stride + inner, by[i] = outer * weight.outer_stride;
    to[i] = int64_t{outer} * terms.inner + inner;
  }

  for (int row = first; row < last; ++row) {
    Word sums[N] = {};
    int count = 0;
    const int end = args.csr.rowptr[row + 1];
    for (int position = args.csr.rowptr[row]; position < end; ++position) {
      const int ahead = lesser(position + kLookAhead, positions - 1);
      if (lhs.index) {
        const T* next = lhs.at<T>(lhs.index[ahead], 0, 0);
        GNN_UNROLL
        for (int i = 0; i < N; i += divide_up(64, sizeof(T) * kColumns))
          prefetch(next + from[i], 1);
      }
      if (weight.index) prefetch(weight.at<A>(weight.index[ahead], 0, 0) + by[0], 1);

      const int lhs_row = lhs.row(position), weight_row = weight.row(position);
      if ((lhs_row | weight_row) < 0 || !terms.keeps(position)) continue;
      ++count;
      const T* values = lhs.at<T>(lhs_row, 0, 0);
      if (weight.data) {
        const A* factors = weight.at<A>(weight_row, 0, 0);
        GNN_UNROLL
        for (int i = 0; i < N; ++i) sums[i] += factors[by[i]] * Lane::widened(values + from[i]);
      } else {
        GNN_UNROLL
        for (int i = 0; i < N; ++i) sums[i] += Lane::widened(values + from[i]);
      }
    }

    const A divisor = greater(count, 1);
    if (args.shares) static_cast<A*>(args.shares)[row] = 1 / divisor;
    T* out = static_cast<T*>(args.out[0]) + int64_t{row} * terms.outer * terms.inner;
    GNN_UNROLL
    for (int i = 0; i < N; ++i) {
      Word sum = args.shares ? sums[i] / divisor : sums[i];
      if (args.epilogue.row_scale) sum *= static_cast<const A*>(args.epilogue.row_scale)[row];
      if (args.epilogue.addend.data)
        sum += factor * Lane::widened(args.epilogue.addend.at<T>(row, 0, 0) + to[i]);
      Lane::narrow(sum, out + to[i]);
    }
  }
}

template <class T>
void sum_copies(const SpmmArgs& args, int first, int last) {
  with_widest_lane<Accumulator<T>>(args.terms.inner, [&](auto lane) {
    using Words = decltype(lane);
    const int words = args.terms.outer * divide_up(args.terms.inner, Words::kColumns);
    for (int word = 0; word < words; word += 8) {
      const int left = words - word;
      (left > 4   ? sum_words<T, Words, 8>
       : left > 2 ? sum_words<T, Words, 4>
       : left > 1 ? sum_words<T, Words, 2>
                  : sum_words<T, Words, 1>)(args, first, last, word);
    }
  });
}

}  // namespace gnnlayers::cpu::GNN_ISA
