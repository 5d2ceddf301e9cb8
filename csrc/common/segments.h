// Rows cut into typed segments, and how workers share them without the host reading `ptr`.
#pragma once

#include "common/base.h"

namespace gnnlayers {

// A place in the walk over segments and their rows.
struct Cut {
  int segment, row;
};

// Segment t owns rows [ptr[t], ptr[t + 1]). Rows before and after those belong to the untyped
// segments -1 and `count`, which multiply to zero.
//
// `ptr` is not trusted. Its values are clamped, and a binary search is monotone in its key whatever
// the array holds, so the parts between cuts always cover every row and end every segment once.
struct Segments {
  const void* ptr;  // [count + 1]; null for one segment of all rows
  bool wide;        // int64, else int32
  int count;
  int rows;

  GNN_INLINE bool typed(int t) const { return t >= 0 && t < count; }

  GNN_INLINE int begin(int t) const {
    if (t < 0) return 0;
    if (t > count) return rows;
    if (!ptr) return t == 0 ? 0 : rows;
    const int64_t value =
        wide ? static_cast<const int64_t*>(ptr)[t] : static_cast<const int32_t*>(ptr)[t];
    return clamped<int64_t>(value, 0, rows);
  }

  GNN_INLINE int end(int t) const { return begin(t + 1); }

  // The work of the whole walk, when a segment costs as much as `tile` rows beyond its own.
  GNN_INLINE int64_t cost(int tile) const { return rows + int64_t{count} * tile; }

  // Where `part` of `parts` equal shares begins: a whole number of tiles into a segment.
  GNN_INLINE Cut cut(int part, int parts, int tile) const {
    if (part == 0) return {-1, 0};
    if (part == parts) return {count + 1, rows};
    const int64_t target = cost(tile) * part / parts;
    int t = -1;
    for (int high = count; t < high;) {
      const int middle = t + (high - t) / 2;
      if (end(middle) + int64_t{middle + 1} * tile > target) {
        high = middle;
      } else {
        t = middle + 1;
      }
    }
    const int first = begin(t);
    const int into = clamped<int64_t>(target - int64_t{greater(t, 0)} * tile - first, 0,
                                      greater(end(t) - first, 0));
    return {t, first + into / tile * tile};
  }

  // The typed segment that `cut` splits between two parts, or -1.
  GNN_INLINE int split_by(Cut cut) const {
    return typed(cut.segment) && cut.row > begin(cut.segment) ? cut.segment : -1;
  }
};

// Walks one part, a tile of at most `tile` rows of one segment at a time. With kVisitEmpty it stops
// once, with no rows, at each segment that has none here.
template <bool kVisitEmpty>
struct TileWalk {
  int segment, row, stop;  // the segment's rows in this part end at `stop`
  Cut last;

  GNN_INLINE TileWalk(const Segments& segments, Cut first, Cut last)
      : segment(first.segment - 1), row(first.row), stop(first.row), last(last) {
    next_segment(segments);
  }

  GNN_INLINE bool done() const { return segment > last.segment; }
  GNN_INLINE int rows(int tile) const { return lesser(stop - row, tile); }
  GNN_INLINE bool ends_segment(int tile) const { return stop - row <= tile; }

  GNN_INLINE void advance(const Segments& segments, int tile) {
    row += rows(tile);
    if (row == stop) next_segment(segments);
  }

 private:
  GNN_INLINE void next_segment(const Segments& segments) {
    do {
      if (++segment > last.segment) return;
      stop = greater(row, segment == last.segment ? last.row : segments.end(segment));
    } while (!kVisitEmpty && stop == row);
  }
};

}  // namespace gnnlayers
