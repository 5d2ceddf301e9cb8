// The columns that a CPU thread holds in registers, for code that is shared with a GPU's lanes.
#pragma once

#include <cmath>

#include "cpu/elements.h"

namespace gnnlayers::cpu::GNN_ISA {

// kWordCount words of kBytes each. A word of one element is a scalar.
template <class A, int kBytes, int kWordCount = 1>
struct Lane {
  using Element = A;
  using Scalar = A;
  static constexpr int kPerWord = kBytes / sizeof(A);
  using Word = std::conditional_t<kPerWord == 1, A, typename VectorOf<A, kBytes>::type>;
  static constexpr int kWords = kWordCount, kColumns = kWords * kPerWord;

  struct Words {
    Word at[kWords];
  };

  GNN_INLINE static Words read(const A* from) {
    Words words;
    GNN_UNROLL
    for (int i = 0; i < kWords; ++i) std::memcpy(&words.at[i], from + i * kPerWord, kBytes);
    return words;
  }

  GNN_INLINE static void write(A* to, const Word* words) {
    GNN_UNROLL
    for (int i = 0; i < kWords; ++i) std::memcpy(to + i * kPerWord, words + i, kBytes);
  }

  // One word, from and to elements of any type.
  template <class T>
  GNN_INLINE static Word widened(const T* from) {
    if constexpr (std::is_same_v<T, A>) {
      return Lane<A, kBytes>::read(from).at[0];
    } else if constexpr (kPerWord == 1) {
      return static_cast<A>(*from);
    } else {
      return Halves<kPerWord>::widen(from);
    }
  }

  template <class T>
  GNN_INLINE static void narrow(Word word, T* to) {
    if constexpr (std::is_same_v<T, A>) {
      std::memcpy(to, &word, kBytes);
    } else if constexpr (kPerWord == 1) {
      *to = static_cast<T>(word);
    } else {
      Halves<kPerWord>::narrow(word, to);
    }
  }

  // Calls body(its first column) for each word of a row that fills one. The last word ends where
  // the row does, so it may repeat columns of the one before.
  template <class Body>
  GNN_INLINE static void for_each_word(int width, Body body) {
    for (int column = 0; column < width - kPerWord; column += kPerWord) body(column);
    body(width - kPerWord);
  }

  template <class From, class To>
  GNN_INLINE static void copy_row(const From* from, int width, To* to) {
    for_each_word(width, [=](int column) { narrow(widened(from + column), to + column); });
  }

  GNN_INLINE static const A* pinned(const A* pointer) { return pointer; }

  GNN_INLINE static Word root(Word word) {
    if constexpr (kPerWord == 1) {
      return std::sqrt(word);
    } else {
      Word roots;
      for (int i = 0; i < kPerWord; ++i) roots[i] = std::sqrt(word[i]);
      return roots;
    }
  }

  // Adds a word's halves until 16 bytes are left.
  GNN_INLINE static auto folded(Word word) {
    if constexpr (kBytes == 16) {
      return word;
    } else {
      using Half = Lane<A, kBytes / 2>;
      typename Half::Word halves[2];
      std::memcpy(halves, &word, kBytes);
      return Half::folded(halves[0] + halves[1]);
    }
  }

  GNN_INLINE static A sum(Word word) {
    if constexpr (kPerWord == 1) {
      return word;
    } else {
      const auto few = folded(word);
      if constexpr (sizeof(A) == 8) return few[0] + few[1];
      if constexpr (sizeof(A) == 4) return (few[0] + few[2]) + (few[1] + few[3]);
    }
  }
};

template <class A>
using ScalarLane = Lane<A, sizeof(A)>;

// Calls body with the lane of the widest word that so many columns fill.
template <class A, int kBytes = kVectorBytes, class Body>
GNN_INLINE void with_widest_lane(int columns, Body body) {
  if constexpr (kBytes > sizeof(A)) {
    constexpr int kFewer = kBytes > 16 ? kBytes / 2 : sizeof(A);
    if (columns < Lane<A, kBytes>::kColumns) return with_widest_lane<A, kFewer>(columns, body);
  }
  body(Lane<A, kBytes>{});
}

}  // namespace gnnlayers::cpu::GNN_ISA
