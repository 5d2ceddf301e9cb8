// The attention kernel. A task owns a run of whole rows, and sums their values in registers. Half
// types arrive as float32.
#include <stdexcept>

#include "cpu/attention_block.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"

namespace gnnlayers::cpu::GNN_ISA {
namespace {

template <class Lane, class Score, AttentionStep kStep>
class RowAttention : EdgeBlock<Lane, Score, kStep> {
  using Base = EdgeBlock<Lane, Score, kStep>;
  using Base::args_, Base::heads_, Base::padded_, Base::columns_, Base::factor_, Base::att_sums_,
      Base::row_, Base::of_heads_, Base::weights_, Base::slopes_, Base::grads_, Base::means_,
      Base::edges_, Base::count_;
  using Base::kHeads, Base::kLargest, Base::kShare, Base::kMean, Base::kOwnScore;
  using Base::load, Base::add_to, Base::get, Base::put, Base::summary, Base::zeroed,
      Base::each_word, Base::each_heads, Base::each_place, Base::words, Base::next_block,
      Base::drop, Base::weigh_again;
  using typename Base::A, typename Base::Word, typename Base::Heads, typename Base::Edge,
      typename Base::Words;

 public:
  RowAttention(const AttentionArgs& args, A* scratch) : Base(args, scratch) {}

  void run(int row) {
    this->begin(row);
    if constexpr (kStep == AttentionStep::kForward) forward(row);
    if constexpr (kStep == AttentionStep::kBackwardByTarget) backward_by_target(row);
    if constexpr (kStep == AttentionStep::kBackwardBySource) backward_by_source(row);
  }

 private:
  void forward(int target) {
    A *out = zeroed(args_.out, target, columns_), *largest = of_heads_, *total = largest + padded_;
    A* shrink = total + padded_;
    for (int head = 0; head < padded_; head += kHeads) {
      put(largest + head, splat<Heads>(kNoScore<A>)), put(total + head, Heads{});
    }
    for (bool first = true; next_block(target); first = false) {
      for (int head = 0; head < padded_; head += kHeads) {
        const Heads before = get(largest + head);
        Heads most = before;
        for (int at = head; at < count_ * padded_; at += padded_) {
          most = get(weights_ + at) > most ? get(weights_ + at) : most;
        }
        for (int at = head; at < count_ * padded_; at += padded_) {
          put(weights_ + at, get(weights_ + at) - most);
        }
        put(largest + head, most), put(shrink + head, first ? Heads{} : before - most);
      }
      each_place([weights = weights_](int64_t at) { weights[at] = decay(weights[at]); });
      if (!first) {
#pragma omp simd
        for (int head = 0; head < padded_; ++head) shrink[head] = decay(shrink[head]);
      }
      for (int head = 0; head < padded_; head += kHeads) {
        Heads sum = get(total + head) * get(shrink + head);
        for (int at = head; at < count_ * padded_; at += padded_) sum += get(weights_ + at);
        put(total + head, sum);
      }
      drop(weights_);
      each_word([&](int head, int column, int at) {
        Word sum = load(out + at) * shrink[head];
        for (int e = 0; e < count_; ++e)
          sum += weights_[e * padded_ + head] * words(edges_[e], head, column).value;
        Lane::write(out + at, &sum);
      });
    }
    auto* normalizers = static_cast<Normalizer<A>*>(args_.normalizers) + int64_t{target} * heads_;
    for (int head = 0; head < heads_; ++head) {
      normalizers[head] = {largest[head], total[head] == 0 ? 0 : 1 / total[head]};
    }
    each_word([&](int head, int, int at) {
      Word word = load(out + at) * normalizers[head].share;
      if (args_.bias) word += load(static_cast<const A*>(args_.bias) + at);
      Lane::write(out + at, &word);
    });
  }

  // With g a weight's gradient, it is the sum of weight * g * slope, less the mean of g times the
  // sum of weight * slope.
  void backward_by_target(int target) {
    A *mean = zeroed(of_heads_, 0, 3 * padded_), *weighed = mean + padded_;
    A* plain = Score::kRows ? zeroed(row_, 0, columns_) : weighed + padded_;
    A* out = zeroed(args_.target_gradient, target, Score::kRows ? columns_ : heads_);
    const auto* normalizers =
        static_cast<Normalizer<A>*>(args_.normalizers) + int64_t{target} * heads_;
    for (int head = 0; head < heads_; ++head) {
      summary(target, kLargest)[head] = normalizers[head].largest;
      summary(target, kShare)[head] = normalizers[head].share;
      const bool scored = !Score::kRows && args_.target.data;
      summary(target, kOwnScore)[head] = scored ? *args_.target.template at<A>(target, head, 0) : 0;
    }
    while (next_block(target)) {
      weigh_again();
      for (int head = 0; head < padded_; head += kHeads) {
        Heads means{}, rises{}, terms{};
        for (int at = head; at < count_ * padded_; at += padded_) {
          const Heads weight = get(weights_ + at), slope = get(slopes_ + at);
          const Heads part = weight == 0 ? Heads{} : weight * get(grads_ + at);
          means += part, rises += part * slope, terms += weight * slope;
        }
        put(mean + head, get(mean + head) + means);
        if constexpr (!Score::kRows) {
          put(weighed + head, get(weighed + head) + rises);
          put(plain + head, get(plain + head) + terms);
        }
      }
      if constexpr (Score::kRows) {
        if (out) add_target_rows(out, plain);
      }
    }
    convert(mean, heads_, summary(target, kMean));
    if (!out) return;
    if constexpr (Score::kRows) {
      each_word([&](int head, int, int at) { add_to(out + at, -mean[head] * load(plain + at)); });
    } else {
      for (int head = 0; head < heads_; ++head)
        out[head] = weighed[head] - mean[head] * plain[head];
    }
  }

  void add_target_rows(A* out, A* plain) const {
    each_word([&](int head, int column, int at) {
      Word weighed{}, unweighed{};
      for (int e = 0, i = head; e < count_; ++e, i += padded_) {
        if (weights_[i] == 0) continue;
        const Words w = words(edges_[e], head, column);
        const Word term =
            weights_[i] * slopes_[i] * Score::by_target(w.source, w.target, w.att, factor_);
        weighed += grads_[i] * term, unweighed += term;
      }
      add_to(out + at, weighed), add_to(plain + at, unweighed);
    });
  }

  void backward_by_source(int source) {
    A* values = args_.value_gradient ? zeroed(args_.value_gradient, source, columns_)
                                     : zeroed(row_, 0, columns_);
    A* keys = Score::kKeys ? zeroed(args_.source_gradient, source, columns_) : values;
    A *scores = zeroed(of_heads_, 0, padded_), *edges = static_cast<A*>(args_.edge_gradient);
    while (next_block(source)) {
      weigh_again();
      // From here on, `grads_` are those of the scores' sums.
      each_heads([&](const Edge&, int head, int at) {
        const Heads weight = get(weights_ + at), rise = get(grads_ + at) - get(means_ + at);
        const Heads grad = weight == 0 ? Heads{} : weight * rise * get(slopes_ + at);
        put(grads_ + at, grad), put(scores + head, get(scores + head) + grad);
      });
      for (int e = 0; !Score::kRows && edges && e < count_; ++e) {
        convert(grads_ + e * padded_, heads_, edges + int64_t{edges_[e].id} * heads_);
      }
      drop(weights_);
      each_word([&](int head, int column, int at) {
        Word value{}, key{}, att{};
        for (int e = 0, i = head; e < count_; ++e, i += padded_) {
          const Words w = words(edges_[e], head, column);
          const Word passed = weights_[i] * w.upstream;
          value += passed;
          if constexpr (Score::kRows) {
            Word scored{};
            if (grads_[i] != 0) {
              scored = grads_[i] * Score::by_source(w.source, w.target, w.att, factor_);
              if constexpr (Score::kAtt)
                att += grads_[i] * Score::by_att(w.source, w.target, factor_);
            }
            key += scored;
            if (Score::kKeys) scored += passed;
            if (edges) Lane::write(edges + int64_t{edges_[e].id} * columns_ + at, &scored);
          }
        }
        add_to(values + at, value);
        if (Score::kRows && keys) add_to(keys + at, key);
        if (Score::kAtt) add_to(att_sums_ + at, att);
      });
    }
    if constexpr (!Score::kRows) finish_scalars(source, scores, values);
  }

  void finish_scalars(int source, const A* scores, A* values) {
    const int64_t first = int64_t{source} * heads_;
    if (args_.source_gradient)
      convert(scores, heads_, static_cast<A*>(args_.source_gradient) + first);
    if (!args_.att) return;
    const A* att = static_cast<const A*>(args_.att);
    const A* as_target = static_cast<const A*>(args_.target_gradient) + first;
    each_word([&](int head, int column, int at) {
      add_to(values + at,
             scores[head] * load(att + at) + as_target[head] * load(att + columns_ + at));
      const Word own = load(args_.value.template at<A>(source, head, 0) + column);
      add_to(att_sums_ + at, scores[head] * own),
          add_to(att_sums_ + columns_ + at, as_target[head] * own);
    });
  }
};

template <class Lane, class Score, AttentionStep kStep>
__attribute__((flatten)) void run_rows(const AttentionArgs& args, typename Lane::Scalar* scratch,
                                       int first, int last) {
  RowAttention<Lane, Score, kStep> attention(args, scratch);
  for (int row = first; row < last; ++row) attention.run(row);
}

// The values' dot products with `att`.
template <class Lane>
void write_scalars(const AttentionArgs& args, int first, int last) {
  using A = typename Lane::Scalar;
  for (int row = first; row < last; ++row) {
    for (int end = 0; end < 2; ++end) {
      A* out = static_cast<A*>(args.scalars) + (int64_t{end} * args.value.rows + row) * args.heads;
      for (int head = 0; head < args.heads; ++head) {
        const A* att = static_cast<const A*>(args.att) + (end * args.heads + head) * args.width;
        typename Lane::Word sum{};
        for (int i = 0; i < args.width; i += Lane::kColumns) {
          sum += Lane::widened(args.value.at<A>(row, head, i)) * Lane::widened(att + i);
        }
        out[head] = Lane::sum(sum);
      }
    }
  }
}

template <class Lane, class Score>
void run(const AttentionArgs& args, const Context& context) {
  using A = typename Lane::Scalar;
  const Csr& csr = args.csr;
  const int columns = args.heads * args.width;
  const int tasks = task_count((int64_t{csr.positions} + csr.rows) * (columns + kLineCost),
                               kElementsPerTask, 8 * context.threads);
  if (args.step == AttentionStep::kForward && args.scalars) {
    parallel_for(tasks, context.threads, [&](int64_t task) {
      write_scalars<Lane>(args, args.value.rows * task / tasks,
                          args.value.rows * (task + 1) / tasks);
    });
  }
  const int64_t size = scratch_size<A>(args);
  A* scratch = context.workspace<A>(tasks * size);
  const auto step = args.step == AttentionStep::kForward
                        ? run_rows<Lane, Score, AttentionStep::kForward>
                    : args.step == AttentionStep::kBackwardByTarget
                        ? run_rows<Lane, Score, AttentionStep::kBackwardByTarget>
                        : run_rows<Lane, Score, AttentionStep::kBackwardBySource>;
  parallel_for(tasks, context.threads, [&](int64_t task) {
    step(args, scratch + task * size, first_row(csr, task, tasks), first_row(csr, task + 1, tasks));
  });

  if (args.step != AttentionStep::kBackwardBySource || !args.att_gradient) return;
  for (int column = 0; column < args.att_rows() * columns; ++column) {
    A sum = 0;
    for (int task = 0; task < tasks; ++task) sum += scratch[task * size + column];
    static_cast<A*>(args.att_gradient)[column] = sum;
  }
}

}  // namespace

void attention(const AttentionArgs& given, const Context& context) {
  const AttentionArgs args = given.reading_scalars();
  const bool is_scalar = args.heads * args.width == 1 && args.dtype == DType::kFloat32;
  if (!is_scalar && args.width % (args.dtype == DType::kFloat64 ? 8 : 4)) {
    throw std::logic_error("gnnlayers: a head must be padded to whole lanes");
  }
  dispatch_score(args.score, [&](auto score) {
    using Score = decltype(score);
    if (args.dtype == DType::kFloat64) return run<Lane<double, kVectorBytes>, Score>(args, context);
    if (args.dtype != DType::kFloat32) {
      throw std::logic_error("gnnlayers: the CPU attends in float32 and float64 only");
    }
    if (is_scalar) return run<ScalarLane<float>, Score>(args, context);
    using Wide = Lane<float, kVectorBytes>;
    args.width % Wide::kColumns ? run<Lane<float, 16>, Score>(args, context)
                                : run<Wide, Score>(args, context);
  });
}

}  // namespace gnnlayers::cpu::GNN_ISA
