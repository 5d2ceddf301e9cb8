// The attention kernel's gradients, which find the weights again: by target, and then by source.
#pragma once

#include "cuda/attention/pass.cuh"

namespace gnnlayers::cuda {

template <class A, int kState>
__device__ void add_states(const A* other, A* state) {
#pragma unroll
  for (int i = 0; i < kState; ++i) state[i] += other[i];
}

// With g a weight's gradient, a target's gradient is the sum of weight * g * slope, less the mean
// of g times the sum of weight * slope. State: those two sums, and the mean.
template <class T, class Span, class Score, PerEdge kPerEdge>
class BackwardByTargetPass : public TargetPass<T, Span, Score, kPerEdge> {
  using Base = TargetPass<T, Span, Score, kPerEdge>;
  static constexpr int W = Span::kWidth, kOwn = Score::kRows ? W : 1, kMean = 2 * kOwn;

 public:
  using typename Base::A, typename Base::Edge;
  static constexpr int kDots = Score::kRows + 1, kState = kMean + 1;

  __device__ BackwardByTargetPass(const AttentionArgs& args, HeadPlace place, int target)
      : Base(args, place, target) {
    if (target < 0) return;
    this->own_.upstream = this->row(args.upstream, target);
    normalizer_ = *this->template in_heads<Normalizer<A>>(args, args.normalizers, target);
  }

  __device__ static void clear(A*) {}

  __device__ void dots(const Edge& edge, A* dots) const {
    this->template dots_of<kDots>(this->whole(edge), dots);
  }

  __device__ void add(const AttentionArgs& args, const Edge& read, int id, const A* dots,
                      A* state) {
    const Edge edge = this->whole(read);
    const A sum = Base::sum_of(edge, dots), factor = this->factor_;
    const A weight =
        weight_of(Score::finish(sum, factor) - normalizer_.largest) * normalizer_.share;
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

  __device__ void finish(const AttentionArgs& args, int target, A* state) {
#pragma unroll
    for (int v = 0; v < kOwn; ++v) state[v] -= state[kMean] * state[kOwn + v];
    if constexpr (Score::kRows) this->write(args, args.target_gradient, target, state);
    if constexpr (!Score::kRows) this->write_head(args, args.target_gradient, target, state[0]);
    const Summary<A> summary{normalizer_.largest, normalizer_.share, state[kMean],
                             this->own_.target_score};
    Summary<A>* first = this->first_summary(args, args.csr.rows);
    if (this->place_.inside && this->place_.column == 0)
      first[int64_t{target} * args.tile_heads] = summary;
  }

  // The state of all of a target's edges, from its saved partial sums. The whole line has to take
  // part.
  __device__ void recall(const AttentionArgs& args, int target, A* state) const {
    const auto along = [&](int which) {
      const A part =
          this->dot(this->own_.upstream, this->load(this->saved_sum(args, target, which)));
      return subwarp_sum(normalizer_.share == 0 ? 0 : part, this->place_.line_bits);
    };
    state[kMean] = along(0), state[0] = along(1), state[kOwn] = 0;
  }

 private:
  Normalizer<A> normalizer_;
};

// State: the gradient of the values, and then that of the keys or of the scalar, if there is one.
template <class T, class Span, class Score, PerEdge kPerEdge>
class BackwardBySourcePass : public AttentionPass<T, Span, Score, kPerEdge> {
  using Base = AttentionPass<T, Span, Score, kPerEdge>;
  using typename Base::Ends;
  static constexpr int W = Span::kWidth;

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

  __device__ BackwardBySourcePass(const AttentionArgs& args, HeadPlace place, int source)
      : Base(args, place), upstream_(this->template start<T>(args.upstream)) {
    summaries_ = Lane<T, W>::pinned(this->first_summary(args, args.upstream.rows));
    if constexpr (Score::kRows) targets_ = this->template start<T>(args.target);
    if (source < 0) return;
    own_.value = this->row(args.value, source);
    if constexpr (Score::kKeys) own_.key = this->row(args.source, source);
    if constexpr (!Score::kRows) own_.source_score = this->scalar(args.source, source);
  }

  __device__ static void clear(A*) {}

  __device__ void read(const AttentionArgs& args, int target, int id, Edge& edge) const {
    edge.ends.upstream = this->row(upstream_, args.upstream, target);
    if constexpr (Score::kRows) edge.ends.target = this->row(targets_, args.target, target);
    edge.summary = Lane<A, 4>::read(&summaries_[int64_t{target} * args.tile_heads].largest);
    this->read_edge(args, id, edge.ends);
  }

  __device__ void dots(const Edge& edge, A* dots) const {
    this->template dots_of<kDots>(whole(edge), dots);
  }

  __device__ void add(const AttentionArgs& args, const Edge& edge, int id, const A* dots,
                      A* state) {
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
    if constexpr (Base::kEdgeRows) this->write(args, args.edge_gradient, id, of_edge);
    if constexpr (!Score::kRows) {
      state[W] += grad;
      if constexpr (Base::kNamesEdges) this->write_head(args, args.edge_gradient, id, grad);
    }
  }

  __device__ static void merge(const A* other, A* state) { add_states<A, kState>(other, state); }

  __device__ void finish(const AttentionArgs& args, int source, A* state) {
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
  const Summary<A>* summaries_;
  Ends own_{};
};

}  // namespace gnnlayers::cuda
