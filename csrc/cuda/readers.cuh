// Chooses the EdgeReader for a call of SpMM or SDDMM.
#pragma once

#include "cuda/messages.cuh"
#include "cuda/tiles.cuh"

namespace gnnlayers::cuda {

template <class T>
bool loads_vectors(const Operand& operand) {
  return !operand.data || (operand.inner_stride == 1 && operand.row_bytes % 16 == 0 &&
                           vector_aligned<T>(operand.data, operand.outer_stride));
}

template <class Type>
struct Tag {
  using type = Type;
};

// Calls body with the Tag of the EdgeReader that fits `terms` and, if present, `extra`. Copies
// behind a backward mask get a kernel with kQuickMask, if `quick_mask` allows it. With kNarrowToo,
// so do rows that leave each lane one column.
template <class T, Masking kQuickMask, bool kNarrowToo, class Body>
void dispatch_reader(const EdgeTerms& terms, const Operand& extra, bool quick_mask, Body body) {
  bool vectors = terms.inner % kVector<T> == 0;
  for (const Operand* operand :
       {&terms.message.lhs, &terms.message.rhs, &terms.backward.message.lhs,
        &terms.backward.message.rhs, &terms.backward.extreme, &extra}) {
    vectors &= loads_vectors<T>(*operand);
  }
  const bool copies = terms.message.combine == CombineKind::kCopy &&
                      terms.backward.message.combine == CombineKind::kCopy;
  const auto with_span = [&](auto tag) {
    using Span = typename decltype(tag)::type;
    if (terms.backward.present()) {
      if constexpr (Span::kPacked) {
        if (copies && quick_mask) return body(Tag<EdgeReader<T, Span, Copy, kQuickMask>>{});
      }
      return body(Tag<EdgeReader<T, Span, AnyCombine, Masking::kPerEdge>>{});
    }
    if (copies) return body(Tag<EdgeReader<T, Span, Copy, Masking::kNone>>{});
    if constexpr (Span::kPacked) {
      if (terms.message.combine == CombineKind::kMul) {
        return body(Tag<EdgeReader<T, Span, Mul, Masking::kNone>>{});
      }
    }
    return body(Tag<EdgeReader<T, Span, AnyCombine, Masking::kNone>>{});
  };
  if constexpr (kNarrowToo) {
    if (!vectors && terms.inner <= kLeastLine) return with_span(Tag<Spread<1>>{});
  }
  vectors ? with_span(Tag<Packed<kVector<T>>>{})
          : with_span(Tag<Spread<kVector<Accumulator<T>>>>{});
}

}  // namespace gnnlayers::cuda
