// A training batch norm over the rows that a mask keeps, with a ReLU and a residual if asked.
//
// It takes two passes over parts of the rows. The first sums each part. The second merges the
// parts' sums, in a fixed order, and writes the rows.
#pragma once

#include "common/context.h"

namespace gnnlayers {

// Tensors are contiguous. With `upstream`, `out` is the gradient of x.
struct BatchNormArgs {
  DType dtype;
  int rows, width;
  double momentum, epsilon;
  bool relu;
  const uint8_t* mask;                  // [rows], or null; the other rows of `out` get zeros
  const void *x, *residual, *upstream;  // [rows, width]; the last two may be null
  void* out;
  // [width], in the accumulator's type.
  const void *weight, *bias;         // may be null
  void *mean, *invstd;               // which forward writes and backward reads
  void *running_mean, *running_var;  // may be null
  void *d_weight, *d_bias;
};

void batch_norm(const BatchNormArgs& args, const Context& context);

// The work on V neighboring columns, for both devices.
template <class T, int V, bool kBackward>
struct BatchNormColumns {
  using A = Accumulator<T>;

  struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Elements {
    T at[V];
  };

  struct Row {
    Elements x, other;  // the residual or the upstream gradient
    bool kept;
  };

  // Forward, Welford's mean and squared deviations. Backward, the gradients of bias and weight.
  struct Sums {
    A count, first[V], second[V];

    GNN_INLINE void merge(const Sums& more) {
      const A before = count, share = more.count / greater<A>(count += more.count, 1);
      GNN_UNROLL
      for (int v = 0; v < V; ++v) {
        const A gap = more.first[v] - first[v];
        first[v] += kBackward ? more.first[v] : gap * share;
        second[v] += kBackward ? more.second[v] : more.second[v] + gap * share * before * gap;
      }
    }
  };

  const BatchNormArgs& args;
  int column;
  A weight[V], bias[V], mean[V], invstd[V];

  GNN_INLINE BatchNormColumns(const BatchNormArgs& args, int column) : args(args), column(column) {
    GNN_UNROLL
    for (int v = 0; v < V; ++v) {
      weight[v] = args.weight ? of(args.weight, v) : 1, bias[v] = args.bias ? of(args.bias, v) : 0;
      if (kBackward) mean[v] = of(args.mean, v), invstd[v] = of(args.invstd, v);
    }
  }

  GNN_INLINE A& of(const void* vector, int v) const {
    return static_cast<A*>(const_cast<void*>(vector))[column + v];
  }

  GNN_INLINE Elements& in(const void* matrix, int64_t row) const {
    return static_cast<Elements*>(const_cast<void*>(matrix))[(row * args.width + column) / V];
  }

  GNN_INLINE Row read(int row, bool writing) const {
    const void* other = kBackward ? args.upstream : writing ? args.residual : nullptr;
    return {in(args.x, row), other ? in(other, row) : Elements{}, !args.mask || args.mask[row]};
  }

  GNN_INLINE A normalized(const Row& row, int v) const {
    return times(static_cast<A>(row.x.at[v]) - mean[v], invstd[v]);
  }

  // Rounded as a stored result is, and alike in both directions, so that their ReLUs agree.
  GNN_INLINE A result(const Row& row, int v) const {
    return static_cast<A>(static_cast<T>(fma(normalized(row, v), weight[v], bias[v])));
  }

  GNN_INLINE A passed(const Row& row, int v, A value) const {
    return args.relu && result(row, v) <= 0 ? 0 : value;
  }

  GNN_INLINE void add(Sums& sums, const Row& row) const {
    if (!row.kept) return;
    Sums own{1, {}, {}};
    GNN_UNROLL
    for (int v = 0; v < V; ++v) {
      if (kBackward) {
        own.first[v] = passed(row, v, static_cast<A>(row.other.at[v]));
        own.second[v] = own.first[v] * normalized(row, v);
      } else {
        own.first[v] = static_cast<A>(row.x.at[v]);
      }
    }
    sums.merge(own);
  }

  // Takes the sums of all rows. Whoever `leads` also writes what there is for each column.
  GNN_INLINE void finish(const Sums& all, bool leads) {
    const A momentum = args.momentum;
    GNN_UNROLL
    for (int v = 0; v < V; ++v) {
      if (kBackward) {
        if (leads) of(args.d_bias, v) = all.first[v], of(args.d_weight, v) = all.second[v];
        continue;
      }
      mean[v] = all.first[v];
      invstd[v] = 1 / sqrt(all.second[v] / all.count + static_cast<A>(args.epsilon));
      if (leads) of(args.mean, v) = mean[v], of(args.invstd, v) = invstd[v];
      if (leads && args.running_mean) {
        A &level = of(args.running_mean, v), &spread = of(args.running_var, v);
        level = (1 - momentum) * level + momentum * mean[v];
        spread = (1 - momentum) * spread + momentum * all.second[v] / (all.count - 1);
      }
    }
  }

  GNN_INLINE void write(const Sums& all, const Row& row, int at) const {
    const A share = 1 / all.count;
    Elements out;
    GNN_UNROLL
    for (int v = 0; v < V; ++v) {
      const A other = static_cast<A>(row.other.at[v]);
      const A drift = (all.first[v] + normalized(row, v) * all.second[v]) * share;
      const A value = kBackward ? (passed(row, v, other) - drift) * invstd[v] * weight[v]
                                : passed(row, v, result(row, v)) + other;
      out.at[v] = static_cast<T>(row.kept ? value : A(0));
    }
    in(args.out, at) = out;
  }
};

}  // namespace gnnlayers
