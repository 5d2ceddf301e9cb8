// Which edges one node draws from one relation. gnnlayers/graph/sampling_reference.py makes the
// same draws from the same random numbers.
#pragma once

#include "common/indices.h"
#include "common/sample_neighbors.h"

namespace gnnlayers::sampling {

// The first index in [low, high) that fails the test, which all earlier ones pass; else `high`.
template <class Test>
GNN_INLINE int first_failing(int low, int high, Test passes) {
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (passes(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// A rank numbers the positions that are not hidden, so that a draw need not know of those.
GNN_INLINE int rank_of(const Incoming& edges, int position) {
  return position -
         first_failing(0, edges.hidden_count, [&](int k) { return edges.hidden[k] < position; });
}

GNN_INLINE int position_of(const Incoming& edges, int rank) {
  return rank +
         first_failing(0, edges.hidden_count, [&](int k) { return edges.hidden[k] - k <= rank; });
}

GNN_INLINE double weight_of(const Incoming& edges, int rank) {
  return edges.weight[position_of(edges, rank)];
}

// The ranks that a node may draw.
struct Span {
  int first, size;
};

// A number depends on its task and its turn alone, so tasks can run in any order.
struct Random {
  uint64_t key, task;

  GNN_INLINE uint64_t bits(int turn) const { return mix(mix(key, task << 32 | turn), 0); }
  GNN_INLINE int below(int bound, int turn) const { return (bits(turn) & INT64_MAX) % bound; }
  GNN_INLINE double exponential(int turn) const {
    return -log(((bits(turn) >> 12) + 0.5) * 0x1p-52);
  }
};

// Each method writes `count` ranks of the span, and `count` is at least 1.
struct Draw {
  Span span;
  Random random;
  int count;
  int32_t* ranks;

  GNN_INLINE void all() const {
    for (int turn = 0; turn < count; ++turn) ranks[turn] = span.first + turn;
  }

  GNN_INLINE void uniform_with_replacement() const {
    for (int turn = 0; turn < count; ++turn)
      ranks[turn] = span.first + random.below(span.size, turn);
  }

  // Floyd's algorithm, which takes `count` steps however large a hub is. `taken` has room for a
  // hash set of twice as many.
  GNN_INLINE void uniform(int32_t* taken) const {
    const uint64_t slots = 2 * uint64_t(count);
    for (uint64_t slot = 0; slot < slots; ++slot) taken[slot] = -1;
    const auto slot_of = [&](int place) {
      uint64_t slot = uint32_t(place) * 0x9e3779b1u * slots >> 32;
      while (taken[slot] >= 0 && taken[slot] != place) slot = slot + 1 < slots ? slot + 1 : 0;
      return slot;
    };
    for (int turn = 0; turn < count; ++turn) {
      const int last = span.size - count + turn;
      int place = random.below(last + 1, turn);
      uint64_t slot = slot_of(place);
      if (taken[slot] == place) slot = slot_of(place = last);
      taken[slot] = place;
      ranks[turn] = span.first + place;
    }
  }

  // The uniform numbers are made in rising order, so one walk along the weights serves them all.
  GNN_INLINE void weighted_with_replacement(const Incoming& edges) const {
    double total = 0, passed = 0, exponent = 0;
    int rank = span.first, last = span.first;
    for (int at = span.first; at < span.first + span.size; ++at) {
      if (const double weight = weight_of(edges, at); weight > 0) total += weight, last = at;
    }
    for (int turn = 0; turn < count; ++turn) {
      exponent += random.exponential(turn) / (count - turn);
      const double goal = -expm1(-exponent) * total;
      while (rank < last && passed + weight_of(edges, rank) <= goal)
        passed += weight_of(edges, rank++);
      ranks[turn] = rank;
    }
  }

  // Each edge arrives after an exponential wait whose rate is its weight, and the first `count` win
  // (Efraimidis and Spirakis). `waits` has room for a heap of that many, with the longest on top.
  GNN_INLINE void weighted(const Incoming& edges, double* waits) const {
    for (int turn = 0; turn < count; ++turn) waits[turn] = INFINITY, ranks[turn] = span.first;
    for (int place = 0; place < span.size; ++place) {
      const double weight = weight_of(edges, span.first + place);
      if (weight == 0) continue;
      const double wait = lesser(random.exponential(place) / weight, DBL_MAX);
      if (wait < waits[0]) replace_top(waits, count, wait, span.first + place);
    }
    for (int size = count - 1; size > 0; --size) {  // sorts them by arrival
      const int top = ranks[0];
      replace_top(waits, size, waits[size], ranks[size]);
      ranks[size] = top;
    }
  }

 private:
  GNN_INLINE void replace_top(double* waits, int size, double wait, int rank) const {
    int64_t hole = 0;
    for (int64_t child = 1; child < size; hole = child, child = 2 * hole + 1) {
      if (child + 1 < size && waits[child + 1] > waits[child]) ++child;
      if (waits[child] <= wait) break;
      waits[hole] = waits[child], ranks[hole] = ranks[child];
    }
    waits[hole] = wait, ranks[hole] = rank;
  }
};

}  // namespace gnnlayers::sampling
