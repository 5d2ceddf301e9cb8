// What one lane of the attend kernel does with a group's edges. A lane owns W columns of one head,
// and a line of lanes the whole head.
//
// A pass `read`s an edge, gives its parts of kDots `dots` over the line, and `add`s the edge to a
// state of kState accumulators. It `merge`s the states of a split group, and `finish`es one.
#pragma once

#include "common/scores.h"
#include "cuda/lanes.cuh"

namespace gnnlayers::cuda {

// A lane beyond the last head or column reads the first, and neither counts nor writes.
struct HeadPlace {
  int head, column;
  bool inside;
  int line_bits;  // log2 of the lanes that share a head
};

// The error of the fast one grows with the argument, where the weight has become negligible.
__device__ inline float weight_of(float exponent) { return __expf(exponent); }
__device__ inline double weight_of(double exponent) { return exp(exponent); }

// kEdgeRows: whether the edges may have rows of their own.
template <class T, int W, class ScoreType, bool kEdgeRows>
class AttendPass {
 public:
  using A = Accumulator<T>;
  using Score = ScoreType;
  static constexpr int kWidth = W, kAttRows = 0;
  static constexpr bool kFetchesScalars = !Score::kRows;

 protected:
  using Row = Pack<T, W>;

  // All that an edge's message and score depend on. A pass fills in its group's side once.
  struct Ends {
    Row value, key, target, upstream, edge;
    A source_score, target_score, edge_score;
  };

  __device__ AttendPass(const AttendArgs& args, HeadPlace place)
      : place_(place), factor_(args.factor), kept_(args.kept_scale) {
    if (args.seed) dropout_ = args.dropout_of(__ldg(args.seed));
    if constexpr (Score::kAtt) att_ = att_row(args, 0);
  }

  template <class E>
  __device__ const char* start(const Operand& operand) const {
    const E* first = operand.at<E>(0, place_.head, 0) + place_.column;
    return Lane<T, W>::pinned(reinterpret_cast<const char*>(first));
  }

  __device__ static Row row(const char* start, const Operand& operand, int row) {
    const uint64_t offset = uint64_t{static_cast<uint32_t>(row)} * operand.row_bytes;
    return Lane<T, W>::read(reinterpret_cast<const T*>(start + offset));
  }

  __device__ Row row(const Operand& operand, int row) const {
    return Lane<T, W>::read(operand.at<T>(row, place_.head, 0) + place_.column);
  }

  __device__ A scalar(const Operand& operand, int row) const {
    return operand.data ? __ldg(operand.at<A>(row, place_.head, 0)) : 0;
  }

  __device__ Pack<A, W> att_row(const AttendArgs& args, int row) const {
    return Lane<T, W>::read(in_rows<const A>(args, args.att, row));
  }

  __device__ void read_edge(const AttendArgs& args, int id, Ends& ends) const {
    if constexpr (!Score::kRows) ends.edge_score = scalar(args.edge, id);
    if constexpr (kEdgeRows) ends.edge = args.edge.data ? row(args.edge, id) : Row{};
  }

  // The lane's place in a contiguous [rows, heads, width], and in a [rows, heads].
  template <class E, class Data>
  __device__ E* in_rows(const AttendArgs& args, Data* data, int row) const {
    return in_heads<E>(args, data, row, args.width) + place_.column;
  }

  template <class E, class Data>
  __device__ E* in_heads(const AttendArgs& args, Data* data, int row, int width = 1) const {
    return static_cast<E*>(data) + (int64_t{row} * args.heads + place_.head) * width;
  }

  __device__ void write(const AttendArgs& args, void* out, int row, const A* words) const {
    if (out && place_.inside) Lane<T, W>::write(in_rows<T>(args, out, row), words);
  }

  template <class E>
  __device__ void write_head(const AttendArgs& args, void* out, int row, E value) const {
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
    return Score::kRows ? dots[0] : ends.source_score + ends.target_score + ends.edge_score;
  }

  __device__ A kept(const AttendArgs& args, int id) const {
    if (!args.seed) return 1;
    return dropout_.keeps(id, place_.head) ? kept_ : 0;
  }

  HeadPlace place_;
  A factor_, kept_;
  Dropout dropout_;
  Pack<A, W> att_;
};

// The passes that are grouped by target.
template <class T, int W, class Score, bool kEdgeRows>
class TargetPass : public AttendPass<T, W, Score, kEdgeRows> {
  using Base = AttendPass<T, W, Score, kEdgeRows>;

 public:
  using Edge = typename Base::Ends;
  static constexpr bool kBySource = false;

  __device__ TargetPass(const AttendArgs& args, HeadPlace place, int target)
      : Base(args, place), values_(this->template start<T>(args.value)) {
    if constexpr (Score::kKeys) keys_ = this->template start<T>(args.source);
    if (target < 0) return;
    if constexpr (Score::kRows) own_.target = this->row(args.target, target);
    if constexpr (!Score::kRows) own_.target_score = this->scalar(args.target, target);
  }

  __device__ void read(const AttendArgs& args, int source, int id, Edge& edge) const {
    edge.value = Base::row(values_, args.value, source);
    if constexpr (Score::kKeys) edge.key = Base::row(keys_, args.source, source);
    if constexpr (!Score::kRows) edge.source_score = this->scalar(args.source, source);
    this->read_edge(args, id, edge);
  }

 protected:
  __device__ Edge whole(Edge edge) const {
    edge.target = own_.target, edge.upstream = own_.upstream, edge.target_score = own_.target_score;
    return edge;
  }

  const char *values_, *keys_;
  Edge own_{};
};

// State: the weighted values, the largest score, and the sum of the weights.
template <class T, int W, class Score, bool kEdgeRows>
class ForwardPass : public TargetPass<T, W, Score, kEdgeRows> {
  using Base = TargetPass<T, W, Score, kEdgeRows>;

 public:
  using Base::Base;
  using typename Base::A, typename Base::Edge;
  static constexpr int kDots = Score::kRows, kState = W + 2, kLargest = W, kTotal = W + 1;

  __device__ static void clear(A* state) { state[kLargest] = kNoScore<A>; }

  __device__ void dots(const Edge& edge, A* dots) const {
    this->template dots_of<kDots>(this->whole(edge), dots);
  }

  __device__ void add(const AttendArgs& args, const Edge& edge, int id, const A* dots, A* state) {
    const A score = Score::finish(Base::sum_of(this->whole(edge), dots), this->factor_);
    A shrink, weight;
    rescale(score, state, shrink, weight);
    state[kTotal] = state[kTotal] * shrink + weight;
    weight *= this->kept(args, id);
#pragma unroll
    for (int v = 0; v < W; ++v) state[v] = state[v] * shrink + weight * Base::value(edge, v);
  }

  __device__ static void merge(const A* other, A* state) {
    A shrink, weight;
    rescale(other[kLargest], state, shrink, weight);
#pragma unroll
    for (int v = 0; v < kState; ++v) {
      if (v != kLargest) state[v] = state[v] * shrink + weight * other[v];
    }
  }

  __device__ void finish(const AttendArgs& args, int target, A* state) {
    const A share = state[kTotal] == 0 ? 0 : 1 / state[kTotal];
#pragma unroll
    for (int v = 0; v < W; ++v) state[v] *= share;
    if (args.bias) {
      const auto bias = Lane<T, W>::read(this->template in_rows<const T>(args, args.bias, 0));
#pragma unroll
      for (int v = 0; v < W; ++v) state[v] += static_cast<A>(bias.at[v]);
    }
    this->write(args, args.out, target, state);
    this->write_head(args, args.normalisers, target, Normaliser<A>{state[kLargest], share});
  }

 private:
  // One of the two factors is 1, so one exponential serves. A score of +inf makes it NaN.
  __device__ static void rescale(A score, A* state, A& shrink, A& weight) {
    const bool rises = score > state[kLargest];
    const A high = rises ? score : state[kLargest];
    const A less = weight_of((rises ? state[kLargest] : score) - high);
    shrink = rises ? less : 1, weight = rises ? high - high + 1 : less;
    state[kLargest] = high;
  }
};

// An additive score whose scalars are the values' dot products with `att`. Taking a source's from
// its row, which is read anyway, is as quick as fetching it. Each node's own are left for the
// gradients, which need to find the very same.
template <class T, int W>
class ProjectingPass : public ForwardPass<T, W, AdditiveScore, false> {
  using Base = ForwardPass<T, W, AdditiveScore, false>;

 public:
  using typename Base::A, typename Base::Edge;
  static constexpr int kDots = 1;
  static constexpr bool kFetchesScalars = false;

  __device__ ProjectingPass(const AttendArgs& args, HeadPlace place, int target)
      : Base(args, place, -1) {
    const Pack<T, W> own = target < 0 ? Pack<T, W>{} : this->row(args.value, target);
    this->att_ = this->att_row(args, 0);
    const A as_source = team_sum(dot(own, this->att_), place.line_bits);
    this->own_.target_score = team_sum(dot(own, this->att_row(args, 1)), place.line_bits);
    if (target < 0) return;
    this->write_head(args, args.scalars, target, as_source);
    A* second = static_cast<A*>(args.scalars) + int64_t{args.value.rows} * args.heads;
    this->write_head(args, second, target, this->own_.target_score);
  }

  __device__ void read(const AttendArgs& args, int source, int id, Edge& edge) const {
    edge.value = Base::row(this->values_, args.value, source);
    this->read_edge(args, id, edge);
  }

  __device__ void dots(const Edge& edge, A* dots) const { dots[0] = dot(edge.value, this->att_); }

  __device__ void add(const AttendArgs& args, Edge edge, int id, const A* dots, A* state) {
    edge.source_score = dots[0];
    Base::add(args, edge, id, dots, state);
  }

 private:
  __device__ A dot(const Pack<T, W>& row, const Pack<A, W>& att) const {
    A sum = 0;
#pragma unroll
    for (int v = 0; v < W; ++v) sum = fma(static_cast<A>(row.at[v]), att.at[v], sum);
    return this->place_.inside ? sum : 0;
  }
};

template <class A, int kState>
__device__ void add_states(const A* other, A* state) {
#pragma unroll
  for (int i = 0; i < kState; ++i) state[i] += other[i];
}

// With g a weight's gradient, a target's gradient is the sum of weight * g * slope, less the mean
// of g times the sum of weight * slope. State: those two sums, and the mean.
template <class T, int W, class Score, bool kEdgeRows>
class TargetGradientPass : public TargetPass<T, W, Score, kEdgeRows> {
  using Base = TargetPass<T, W, Score, kEdgeRows>;
  static constexpr int kOwn = Score::kRows ? W : 1, kMean = 2 * kOwn;

 public:
  using typename Base::A, typename Base::Edge;
  static constexpr int kDots = Score::kRows + 1, kState = kMean + 1;

  __device__ TargetGradientPass(const AttendArgs& args, HeadPlace place, int target)
      : Base(args, place, target) {
    if (target < 0) return;
    this->own_.upstream = this->row(args.upstream, target);
    normaliser_ = *this->template in_heads<Normaliser<A>>(args, args.normalisers, target);
  }

  __device__ static void clear(A*) {}

  __device__ void dots(const Edge& edge, A* dots) const {
    this->template dots_of<kDots>(this->whole(edge), dots);
  }

  __device__ void add(const AttendArgs& args, const Edge& read, int id, const A* dots, A* state) {
    const Edge edge = this->whole(read);
    const A sum = Base::sum_of(edge, dots), factor = this->factor_;
    const A weight =
        weight_of(Score::finish(sum, factor) - normaliser_.largest) * normaliser_.share;
    if (weight == 0) return;
    const A grad = dots[kDots - 1] * this->kept(args, id),
            plain = weight * Score::slope(sum, factor);
    state[kMean] += weight * grad;
#pragma unroll
    for (int v = 0; v < kOwn; ++v) {
      A term = 1;
      if constexpr (Score::kRows) {
        term = Score::by_target(Base::source(edge, v), Base::target(edge, v), this->att_.at[v],
                                factor);
      }
      state[v] += plain * grad * term, state[kOwn + v] += plain * term;
    }
  }

  __device__ static void merge(const A* other, A* state) { add_states<A, kState>(other, state); }

  __device__ void finish(const AttendArgs& args, int target, A* state) {
#pragma unroll
    for (int v = 0; v < kOwn; ++v) state[v] -= state[kMean] * state[kOwn + v];
    if constexpr (Score::kRows) this->write(args, args.target_gradient, target, state);
    if constexpr (!Score::kRows) this->write_head(args, args.target_gradient, target, state[0]);
    const Summary<A> summary{normaliser_.largest, normaliser_.share, state[kMean],
                             this->own_.target_score};
    this->write_head(args, args.summaries, target, summary);
  }

 private:
  Normaliser<A> normaliser_;
};

// State: the gradient of the values, and then that of the keys or of the scalar, if there is one.
template <class T, int W, class Score, bool kEdgeRows>
class SourceGradientPass : public AttendPass<T, W, Score, kEdgeRows> {
  using Base = AttendPass<T, W, Score, kEdgeRows>;
  using typename Base::Ends;

 public:
  using typename Base::A;
  static constexpr bool kBySource = true;
  static constexpr int kDots = Score::kRows + 1;
  static constexpr int kState = W + (Score::kKeys ? W : !Score::kRows);
  static constexpr int kAttRows = Score::kRows ? Score::kAtt : 2;

  struct Edge {
    Ends ends;
    Pack<A, 4> summary;
  };

  A att_sums[greater(kAttRows, 1)][W] = {};

  __device__ SourceGradientPass(const AttendArgs& args, HeadPlace place, int source)
      : Base(args, place), upstream_(this->template start<T>(args.upstream)) {
    if constexpr (Score::kRows) targets_ = this->template start<T>(args.target);
    if (source < 0) return;
    own_.value = this->row(args.value, source);
    if constexpr (Score::kKeys) own_.key = this->row(args.source, source);
    if constexpr (!Score::kRows) own_.source_score = this->scalar(args.source, source);
  }

  __device__ static void clear(A*) {}

  __device__ void read(const AttendArgs& args, int target, int id, Edge& edge) const {
    edge.ends.upstream = Base::row(upstream_, args.upstream, target);
    if constexpr (Score::kRows) edge.ends.target = Base::row(targets_, args.target, target);
    edge.summary = Lane<A, 4>::read(this->template in_heads<A>(args, args.summaries, target, 4));
    this->read_edge(args, id, edge.ends);
  }

  __device__ void dots(const Edge& edge, A* dots) const {
    this->template dots_of<kDots>(whole(edge), dots);
  }

  __device__ void add(const AttendArgs& args, const Edge& edge, int id, const A* dots, A* state) {
    const Ends ends = whole(edge);
    const Summary<A> summary = summary_of(edge);
    const A sum = Base::sum_of(ends, dots), factor = this->factor_, kept = this->kept(args, id);
    const A weight = weight_of(Score::finish(sum, factor) - summary.largest) * summary.share;
    if (weight == 0) return;
    const A grad = weight * (dots[kDots - 1] * kept - summary.mean) * Score::slope(sum, factor);
    A of_edge[W];
#pragma unroll
    for (int v = 0; v < W; ++v) {
      const A passed = weight * kept * static_cast<A>(ends.upstream.at[v]);
      state[v] += passed;
      if constexpr (Score::kRows) {
        const A source = Base::source(ends, v), target = Base::target(ends, v);
        const A scored = grad * Score::by_source(source, target, this->att_.at[v], factor);
        state[Score::kKeys ? W + v : v] += scored;
        of_edge[v] = Score::kKeys ? scored + passed : scored;
        if constexpr (Score::kAtt) att_sums[0][v] += grad * Score::by_att(source, target, factor);
      }
    }
    if constexpr (kEdgeRows) this->write(args, args.edge_gradient, id, of_edge);
    if constexpr (!Score::kRows)
      state[W] += grad, this->write_head(args, args.edge_gradient, id, grad);
  }

  __device__ static void merge(const A* other, A* state) { add_states<A, kState>(other, state); }

  __device__ void finish(const AttendArgs& args, int source, A* state) {
    if constexpr (Score::kKeys) this->write(args, args.source_gradient, source, state + W);
    if constexpr (!Score::kRows) {
      this->write_head(args, args.source_gradient, source, state[W]);
      if (args.att) {
        const A grads[] = {state[W],
                           *this->template in_heads<A>(args, args.target_gradient, source)};
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          const Pack<A, W> att = this->att_row(args, k);
#pragma unroll
          for (int v = 0; v < W; ++v) {
            state[v] += grads[k] * att.at[v];
            att_sums[k][v] = grads[k] * static_cast<A>(own_.value.at[v]);
          }
        }
      }
    }
    this->write(args, args.value_gradient, source, state);
  }

 private:
  __device__ static Summary<A> summary_of(const Edge& edge) {
    const A* words = edge.summary.at;
    return {words[0], words[1], words[2], words[3]};
  }

  __device__ Ends whole(const Edge& edge) const {
    Ends ends = edge.ends;
    ends.value = own_.value, ends.key = own_.key, ends.source_score = own_.source_score;
    ends.target_score = summary_of(edge).score;
    return ends;
  }

  const char *upstream_, *targets_;
  Ends own_{};
};

}  // namespace gnnlayers::cuda
