// graph_norm: out = scale * weight * (x - center) / sqrt(spread + epsilon) + bias. The center is
// mean_scale times the mean of a graph's rows, and the spread their mean square distance from it.
// Either is taken for each channel, or over all of them.
//
// Both devices run this code. A `Team` owns a graph, and has these loops over it:
//   sum_rows(into, term)  into[c] = the sum of term(at, c), where `at` is an element's place in x
//   each_element(visit)   visit(at, c)
//   each_channel(visit)   visit(c)
//   channel_mean(term)    the mean of term(c), for which the team has to own all channels
// What one loop writes, the next may read.
#pragma once

#include "common/context.h"

namespace gnnlayers {

// Tensors are contiguous. Without `sums`, `out` is the result, and `statistics` are written. With
// them, `out` is the gradient of x.
struct GraphNormArgs {
  // As in gnnlayers/_primitives/by_graph.py.
  enum Statistic { kMean, kVariance, kOffset, kGain, kFactor };
  enum Sum { kOfBias, kOfWeight, kOfMeanScale, kTilt, kLevel };

  DType dtype;
  int graphs, rows, width;
  const int32_t *rowptr, *perm;  // positions from rowptr[graphs] on are dropped; perm may be null
  bool pools_mean, pools_variance;
  bool divides;  // by the root; if not, the rows are only centered
  double scale, epsilon;
  const void *x, *upstream;                // [rows, width]
  const void *weight, *bias, *mean_scale;  // [width], in the accumulator's type; or null
  void* out;
  void *statistics, *sums;  // [5, graphs, width], in the accumulator's type

  GNN_INLINE int64_t row_at(int position) const {
    return int64_t{perm ? perm[position] : position} * width;
  }
};

template <class T>
class GraphNorm {
  using A = Accumulator<T>;
  using Args = GraphNormArgs;

 public:
  GNN_INLINE GraphNorm(const Args& args, int graph)
      : args_(args),
        graph_(graph),
        count_(args.rowptr[graph + 1] - args.rowptr[graph]),
        share_(A(1) / greater(count_, 1)) {}

  template <class Team>
  GNN_INLINE void forward(const Team& team) const {
    const T* x = static_cast<const T*>(args_.x);
    A *mean = statistic(Args::kMean), *variance = statistic(Args::kVariance),
      *offset = statistic(Args::kOffset), *gain = statistic(Args::kGain),
      *factor = statistic(Args::kFactor);
    team.sum_rows(mean, [=](int64_t at, int) { return static_cast<A>(x[at]); });
    team.each_channel([&](int c) { mean[c] /= greater(count_, 1); });
    team.sum_rows(variance, [=](int64_t at, int c) {
      const A distance = static_cast<A>(x[at]) - mean[c];
      return distance * distance;
    });

    const A center = args_.pools_mean ? team.channel_mean([=](int c) { return mean[c]; }) : 0;
    team.each_channel([&](int c) {
      variance[c] *= share_;
      offset[c] = args_.pools_mean ? mean[c] - center : mean[c] * (1 - mean_scale(c));
    });
    const auto spread = [=](int c) { return variance[c] + offset[c] * offset[c]; };
    const A pooled = args_.pools_variance ? team.channel_mean(spread) : 0;
    team.each_channel([&](int c) {
      const A square = (args_.pools_variance ? pooled : spread(c)) + static_cast<A>(args_.epsilon);
      gain[c] = !args_.divides ? 1 : count_ ? 1 / std::sqrt(square) : 0;
      factor[c] = gain[c] * weight(c);
    });

    const A* bias = static_cast<const A*>(args_.bias);
    T* out = static_cast<T*>(args_.out);
    team.each_element([=](int64_t at, int c) {
      const A scaled = (static_cast<A>(x[at]) - mean[c] + offset[c]) * factor[c];
      out[at] = static_cast<T>(bias ? scaled + bias[c] : scaled);
    });
  }

  // The gradient of x is factor * upstream - tilt * (x - center) - level.
  template <class Team>
  GNN_INLINE void backward(const Team& team) const {
    const T *x = static_cast<const T*>(args_.x), *upstream = static_cast<const T*>(args_.upstream);
    const A *mean = statistic(Args::kMean), *offset = statistic(Args::kOffset),
            *gain = statistic(Args::kGain), *factor = statistic(Args::kFactor);
    A *total = sum(Args::kOfBias), *moment = sum(Args::kOfWeight), *tilt = sum(Args::kTilt),
      *level = sum(Args::kLevel);
    const auto centered = [=](int64_t at, int c) {
      return static_cast<A>(x[at]) - mean[c] + offset[c];
    };
    team.sum_rows(total, [=](int64_t at, int) { return static_cast<A>(upstream[at]); });
    team.sum_rows(
        moment, [=](int64_t at, int c) { return static_cast<A>(upstream[at]) * centered(at, c); });

    const auto pull = [=](int c) { return factor[c] * moment[c]; };
    const auto push = [=](int c) { return factor[c] * total[c]; };
    const A pooled_pull = args_.pools_variance ? team.channel_mean(pull) : 0;
    const A pooled_push = args_.pools_mean ? team.channel_mean(push) : 0;
    team.each_channel([&](int c) {
      const A of_spread = !args_.divides ? 0 : args_.pools_variance ? pooled_pull : pull(c);
      tilt[c] = of_spread * gain[c] * gain[c] * share_;
      const A of_center = tilt[c] * count_ * offset[c] - push(c);
      level[c] = (args_.pools_mean ? pooled_push : -mean_scale(c) * of_center) * share_;
      sum(Args::kOfMeanScale)[c] = mean[c] * of_center;
      moment[c] *= gain[c] * static_cast<A>(args_.scale);
    });

    T* out = static_cast<T*>(args_.out);
    team.each_element([=](int64_t at, int c) {
      const A direct = factor[c] * static_cast<A>(upstream[at]);
      out[at] = static_cast<T>(direct - tilt[c] * centered(at, c) - level[c]);
    });
  }

 private:
  GNN_INLINE A* row_of(void* table, int which) const {
    return static_cast<A*>(table) + (int64_t{which} * args_.graphs + graph_) * args_.width;
  }
  GNN_INLINE A* statistic(Args::Statistic which) const { return row_of(args_.statistics, which); }
  GNN_INLINE A* sum(Args::Sum which) const { return row_of(args_.sums, which); }

  GNN_INLINE A weight(int c) const {
    return static_cast<A>(args_.scale) *
           (args_.weight ? static_cast<const A*>(args_.weight)[c] : 1);
  }
  GNN_INLINE A mean_scale(int c) const {
    return args_.mean_scale ? static_cast<const A*>(args_.mean_scale)[c] : 1;
  }

  const Args& args_;
  const int graph_, count_;
  const A share_;
};

void graph_norm(const GraphNormArgs& args, const Context& context);

}  // namespace gnnlayers
