// The attention kernel's first step: an online softmax, and the sum of the values under it.
#pragma once

#include "cuda/attention/pass.cuh"

namespace gnnlayers::cuda {

// State: the weighted values, the largest score, and the sum of the weights. With kSavesSums the
// two sums follow again, with each weight times its score's slope.
template <class T, class Span, class Score, PerEdge kPerEdge, bool kSavesSums = false>
class ForwardPass : public TargetPass<T, Span, Score, kPerEdge> {
  using Base = TargetPass<T, Span, Score, kPerEdge>;
  static constexpr int W = Span::kWidth;

 public:
  using Base::Base;
  using typename Base::A, typename Base::Edge;
  static constexpr bool kRescales = true;
  static constexpr int kDots = Score::kRows, kLargest = W, kTotal = W + 1;
  static constexpr int kSloped = W + 2, kSlopedTotal = kSloped + W,
                       kState = kSavesSums ? kSlopedTotal + 1 : kSloped;

  __device__ static void clear(A* state) { state[kLargest] = kNoScore<A>; }

  __device__ void dots(const Edge& edge, A* dots) const {
    this->template dots_of<kDots>(this->whole(edge), dots);
  }

  __device__ A score(const Edge& edge, const A* dots) const {
    return Score::finish(Base::sum_of(this->whole(edge), dots), this->factor_);
  }

  // Makes room for scores up to `most`. Once for several edges, it costs each of them little.
  __device__ static void rescale(A most, A* state) {
    const A largest = fmax(most, state[kLargest]), shrink = weight_of(state[kLargest] - largest);
#pragma unroll
    for (int v = 0; v < kState; ++v) state[v] = v == kLargest ? largest : state[v] * shrink;
  }

  // A score of +inf or NaN makes the weight NaN.
  __device__ void add(const AttentionArgs& args, const Edge& edge, int id, const A* dots,
                      A* state) {
    const A weight = weight_of(score(edge, dots) - state[kLargest]), kept = this->kept(args, id);
    const auto add_to = [&](A* row, A& total, A weight) {
      total += weight, weight *= kept;
#pragma unroll
      for (int v = 0; v < W; ++v) row[v] += weight * Base::value(edge, v);
    };
    add_to(state, state[kTotal], weight);
    if constexpr (kSavesSums) {
      const A slope = Score::slope(Base::sum_of(this->whole(edge), dots), this->factor_);
      add_to(state + kSloped, state[kSlopedTotal], weight * slope);
    }
  }

  __device__ static void merge(const A* other, A* state) {
    rescale(other[kLargest], state);
    const A weight = weight_of(other[kLargest] - state[kLargest]);
#pragma unroll
    for (int v = 0; v < kState; ++v) {
      if (v != kLargest) state[v] += weight * other[v];
    }
  }

  __device__ void finish(const AttentionArgs& args, int target, A* state) {
    const A share = state[kTotal] == 0 ? 0 : 1 / state[kTotal];
#pragma unroll
    for (int v = 0; v < W; ++v) state[v] *= share;
    if constexpr (kSavesSums) {
      A* sloped = state + kSloped;
#pragma unroll
      for (int v = 0; v < W; ++v) sloped[v] = (sloped[v] - state[kSlopedTotal] * state[v]) * share;
      this->store(this->saved_sum(args, target, 0), state);
      this->store(this->saved_sum(args, target, 1), sloped);
    }
    if (args.bias) {
      const auto bias = this->load(this->template in_rows<const T>(args, args.bias, 0));
#pragma unroll
      for (int v = 0; v < W; ++v) state[v] += static_cast<A>(bias.at[v]);
    }
    this->write(args, args.out, target, state);
    this->write_head(args, args.normalizers, target, Normalizer<A>{state[kLargest], share});
  }
};

// An additive score whose scalars are the values' dot products with `att`. Taking a source's from
// its row, which is read anyway, is as quick as fetching it. Each node's own are left for the
// gradients, which need to find the very same.
template <class T, class Span, PerEdge kPerEdge, bool kSavesSums>
class ProjectingPass : public ForwardPass<T, Span, AdditiveScore, kPerEdge, kSavesSums> {
  using Base = ForwardPass<T, Span, AdditiveScore, kPerEdge, kSavesSums>;
  using Base::dot;
  static constexpr int W = Span::kWidth;

 public:
  using typename Base::A, typename Base::Edge;
  static constexpr int kDots = 1;
  static constexpr bool kFetchesScalars = false;

  __device__ ProjectingPass(const AttentionArgs& args, HeadPlace place, int target)
      : Base(args, place, -1) {
    const Pack<T, W> own = target < 0 ? Pack<T, W>{} : this->row(args.value, target);
    this->att_ = this->att_row(args, 0);
    const A as_source = subwarp_sum(dot(own, this->att_), place.line_bits);
    this->own_.target_score = subwarp_sum(dot(own, this->att_row(args, 1)), place.line_bits);
    if (target < 0) return;
    this->write_head(args, args.scalars, target, as_source);
    A* second = static_cast<A*>(args.scalars) + int64_t{args.value.rows} * args.heads;
    this->write_head(args, second, target, this->own_.target_score);
  }

  __device__ void read(const AttentionArgs& args, int source, int id, Edge& edge) const {
    edge.value = this->row(this->values_, args.value, source);
    this->read_edge(args, id, edge);
  }

  __device__ void dots(const Edge& edge, A* dots) const { dots[0] = dot(edge.value, this->att_); }

  __device__ A score(Edge edge, const A* dots) const {
    edge.source_score = dots[0];
    return Base::score(edge, dots);
  }

  __device__ void add(const AttentionArgs& args, Edge edge, int id, const A* dots, A* state) {
    edge.source_score = dots[0];
    Base::add(args, edge, id, dots, state);
  }
};

}  // namespace gnnlayers::cuda
