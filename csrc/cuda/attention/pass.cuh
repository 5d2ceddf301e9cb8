// What one lane of the attention kernel does with a row's edges. A lane owns a `Span` of W columns
// of one head, and a line of lanes the whole head.
//
// A pass `read`s an edge, gives its parts of kDots `dots` over the line, and `add`s the edge to a
// state of kState accumulators. It `merge`s the states of a split row, and `finish`es one.
// With kRescales, it is first told the largest `score` of the edges that are to be added.
#pragma once

#include "common/scores.h"
#include "cuda/spans.cuh"

namespace gnnlayers::cuda {

// A lane beyond the last head or column reads the first, and neither counts nor writes.
struct HeadPlace {
  int head, column;
  bool inside;
  int line_bits;  // log2 of the lanes that share a head
};

// The error of the fast one grows with the argument, where the weight has become negligible.
// Unlike __expf, it spends nothing on subnormal results.
__device__ inline float weight_of(float exponent) {
  float weight;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"(exponent * 1.44269504f));
  return weight;
}
__device__ inline double weight_of(double exponent) { return exp(exponent); }

// What a kernel is compiled to take for each edge. Asking for what is absent would be a third of
// its instructions.
enum class PerEdge {
  kNothing,
  kScalars,  // a mask, dropout, and an additive score's scalars
  kRows,     // those, and rows
};

template <class T, class Span, class ScoreType, PerEdge kPerEdge>
class AttentionPass {
 public:
  using A = Accumulator<T>;
  using Score = ScoreType;
  using Columns = Span;
  static constexpr int W = Span::kWidth, kAttRows = 0;
  static constexpr bool kNamesEdges = kPerEdge != PerEdge::kNothing,
                        kEdgeRows = kPerEdge == PerEdge::kRows;
  static constexpr bool kFetchesScalars = false, kRescales = false;

 protected:
  using Row = Pack<T, W>;

  // All that an edge's message and score depend on. A pass fills in its own end once.
  struct Ends {
    Row value, key, target, upstream, edge;
    A source_score, target_score, edge_score;
  };

  __device__ AttentionPass(const AttentionArgs& args, HeadPlace place)
      : place_(place),
        span_(place.line_bits, args.width - place.column),
        factor_(args.factor),
        kept_(args.kept_scale) {
    if constexpr (sizeof(A) == 4) asm("" : "+f"(factor_));  // or it is converted for each edge
    if (kNamesEdges && args.seed) dropout_ = args.dropout_of(__ldg(args.seed));
    if constexpr (Score::kAtt) att_ = att_row(args, 0);
  }

  template <class E>
  __device__ Pack<E, W> load(const E* from) const {
    if constexpr (Span::kPacked)
      return Lane<T, W>::read(from);
    else
      return span_.read(from, 1);
  }

  template <class E>
  __device__ void store(E* to, const A* words) const {
    if constexpr (Span::kPacked) {
      Lane<T, W>::write(to, words);
    } else {
      Pack<E, W> pack;
#pragma unroll
      for (int v = 0; v < W; ++v) pack.at[v] = static_cast<E>(words[v]);
      span_.write(pack, to);
    }
  }

  template <class E>
  __device__ const char* start(const Operand& operand) const {
    const E* first = operand.at<E>(0, place_.head, 0) + place_.column;
    return Lane<T, W>::pinned(reinterpret_cast<const char*>(first));
  }

  __device__ Row row(const char* start, const Operand& operand, int row) const {
    const uint64_t offset = uint64_t{static_cast<uint32_t>(row)} * operand.row_bytes;
    return load(reinterpret_cast<const T*>(start + offset));
  }

  __device__ Row row(const Operand& operand, int row) const {
    return load(operand.at<T>(row, place_.head, 0) + place_.column);
  }

  __device__ A scalar(const Operand& operand, int row) const {
    return operand.data ? __ldg(operand.at<A>(row, place_.head, 0)) : 0;
  }

  __device__ Pack<A, W> att_row(const AttentionArgs& args, int row) const {
    return load(in_rows<const A>(args, args.att, row));
  }

  __device__ void read_edge(const AttentionArgs& args, int id, Ends& ends) const {
    if constexpr (kNamesEdges && !Score::kRows) ends.edge_score = scalar(args.edge, id);
    if constexpr (kEdgeRows) ends.edge = args.edge.data ? row(args.edge, id) : Row{};
  }

  // The lane's place in a contiguous [rows, heads, width], and in a [rows, heads].
  template <class E, class Data>
  __device__ E* in_rows(const AttentionArgs& args, Data* data, int row) const {
    return in_heads<E>(args, data, row, args.width) + place_.column;
  }

  template <class E, class Data>
  __device__ E* in_heads(const AttentionArgs& args, Data* data, int row, int width = 1) const {
    return static_cast<E*>(data) + (int64_t{row} * args.heads + place_.head) * width;
  }

  // Summaries are [tiles, targets, tile_heads], so that those of other tiles' heads take no room in
  // L2 during the last step.
  __device__ Summary<A>* first_summary(const AttentionArgs& args, int targets) const {
    const int first = args.tile_heads == args.heads ? 0 : place_.head & -args.tile_heads;
    return static_cast<Summary<A>*>(args.summaries) +
           (int64_t{first} * targets + (place_.head - first));
  }

  __device__ A* saved_sum(const AttentionArgs& args, int target, int which) const {
    return in_rows<A>(args, args.saved_sums, target) +
           (int64_t{target} + which) * args.heads * args.width;
  }

  // The lane's part of a dot product over the head.
  __device__ A dot(const Row& row, const Pack<A, W>& other) const {
    A sum = 0;
#pragma unroll
    for (int v = 0; v < W; ++v) sum = fma(static_cast<A>(row.at[v]), other.at[v], sum);
    return place_.inside ? sum : 0;
  }

  __device__ void write(const AttentionArgs& args, void* out, int row, const A* words) const {
    if (out && place_.inside) store(in_rows<T>(args, out, row), words);
  }

  template <class E>
  __device__ void write_head(const AttentionArgs& args, void* out, int row, E value) const {
    if (out && place_.inside && place_.column == 0) *in_heads<E>(args, out, row) = value;
  }

  __device__ static A value(const Ends& ends, int v) {
    const A own = static_cast<A>(ends.value.at[v]);
    return kEdgeRows && Score::kKeys ? own + static_cast<A>(ends.edge.at[v]) : own;
  }

  __device__ static A source(const Ends& ends, int v) {
    const A own = static_cast<A>((Score::kKeys ? ends.key : ends.value).at[v]);
    return kEdgeRows ? own + static_cast<A>(ends.edge.at[v]) : own;
  }

  __device__ static A target(const Ends& ends, int v) { return static_cast<A>(ends.target.at[v]); }

  // The score's sum, if it is one of rows; then, if there is room, the weight's gradient.
  template <int kDots>
  __device__ void dots_of(const Ends& ends, A* dots) const {
    A terms = 0, products = 0;
#pragma unroll
    for (int v = 0; v < W; ++v) {
      if constexpr (Score::kRows) {
        terms += Score::term(source(ends, v), target(ends, v), att_.at[v], factor_);
      }
      if constexpr (kDots > Score::kRows) {
        products += value(ends, v) * static_cast<A>(ends.upstream.at[v]);
      }
    }
    if constexpr (Score::kRows) dots[0] = place_.inside ? terms : 0;
    if constexpr (kDots > Score::kRows) dots[kDots - 1] = place_.inside ? products : 0;
  }

  __device__ static A sum_of(const Ends& ends, const A* dots) {
    if constexpr (Score::kRows) return dots[0];
    const A sum = ends.source_score + ends.target_score;
    return kNamesEdges ? sum + ends.edge_score : sum;
  }

  __device__ A kept(const AttentionArgs& args, int id) const {
    if (!kNamesEdges || !args.seed) return 1;
    return dropout_.keeps(id, place_.head) ? kept_ : 0;
  }

  HeadPlace place_;
  Span span_;
  A factor_, kept_;
  Dropout dropout_;
  Pack<A, W> att_;
};

// The passes that are sorted by target.
template <class T, class Span, class Score, PerEdge kPerEdge>
class TargetPass : public AttentionPass<T, Span, Score, kPerEdge> {
  using Base = AttentionPass<T, Span, Score, kPerEdge>;

 public:
  using typename Base::A;
  using Edge = typename Base::Ends;
  static constexpr bool kBySource = false, kFetchesScalars = !Score::kRows;

  __device__ TargetPass(const AttentionArgs& args, HeadPlace place, int target)
      : Base(args, place), values_(this->template start<T>(args.value)) {
    if constexpr (Score::kKeys) sources_ = this->template start<T>(args.source);
    if constexpr (!Score::kRows)
      sources_ = reinterpret_cast<const char*>(args.source.at<A>(0, place.head, 0));
    if (target < 0) return;
    if constexpr (Score::kRows) own_.target = this->row(args.target, target);
    if constexpr (!Score::kRows) own_.target_score = this->scalar(args.target, target);
  }

  __device__ void read(const AttentionArgs& args, int source, int id, Edge& edge) const {
    edge.value = this->row(values_, args.value, source);
    if constexpr (Score::kKeys) edge.key = this->row(sources_, args.source, source);
    if constexpr (!Score::kRows)
      edge.source_score = __ldg(reinterpret_cast<const A*>(
          sources_ + uint64_t{static_cast<uint32_t>(source)} * args.source.row_bytes));
    this->read_edge(args, id, edge);
  }

 protected:
  __device__ Edge whole(Edge edge) const {
    edge.target = own_.target, edge.upstream = own_.upstream, edge.target_score = own_.target_score;
    return edge;
  }

  const char *values_, *sources_;
  Edge own_{};
};

}  // namespace gnnlayers::cuda
