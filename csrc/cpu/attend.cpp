// The attend kernel. A task owns a run of whole groups. It takes a group's edges a block at a time:
// their scores, then all of the block's exponentials in one vectorised loop, and then their rows,
// which are summed in registers. Half types arrive as float32.
#include <stdexcept>

#include "common/scores.h"
#include "cpu/isa.h"
#include "cpu/lanes.h"
#include "cpu/parallel.h"

namespace gnnlayers::cpu::GNN_ISA {
namespace {

constexpr int kEdgesInBlock = 16;

// A task's accumulators: three for each edge of a block and head, four for each head, and three
// rows, of which the first two are its part of the gradient of `att`.
int64_t scratch_size(const AttendArgs& args) {
  return divide_up(int64_t{args.heads} * (3 * kEdgesInBlock + 4 + 3 * args.width), 16) * 16 + 16;
}

template <class Lane, class Score, AttendStep kStep>
class Attender {
  using A = typename Lane::Scalar;
  using Word = typename Lane::Word;
  static constexpr bool kBySource = kStep == AttendStep::kSourceGradient;

  struct Edge {
    int source, target, id;
  };

  // One word of an edge's rows.
  struct Words {
    Word value, source, target, att, upstream;
  };

 public:
  Attender(const AttendArgs& args, A* scratch)
      : args_(args),
        heads_(args.heads),
        columns_(args.heads * args.width),
        factor_(args.factor),
        att_sums_(scratch),
        row_(att_sums_ + 2 * columns_),
        of_heads_(row_ + columns_),
        weights_(of_heads_ + 4 * heads_),
        slopes_(weights_ + kEdgesInBlock * heads_),
        grads_(slopes_ + kEdgesInBlock * heads_) {
    if (args.seed) dropout_ = args.dropout_of(*args.seed);
    fill(att_sums_, 2 * columns_, A(0));
  }

  void run(int group) {
    position_ = args_.grouping.offsets[group], end_ = args_.grouping.offsets[group + 1];
    if constexpr (kStep == AttendStep::kForward) forward(group);
    if constexpr (kStep == AttendStep::kTargetGradient) target_gradient(group);
    if constexpr (kBySource) source_gradient(group);
  }

 private:
  static Word load(const A* from) { return Lane::read(from).at[0]; }
  static void add_to(A* to, Word word) { word += load(to), Lane::write(to, &word); }

  static A scalar(const Operand& operand, int row, int head) {
    return operand.data ? *operand.at<A>(row, head, 0) : 0;
  }

  static A* zeroed(void* out, int row, int width) {
    if (!out) return nullptr;
    A* first = static_cast<A*>(out) + int64_t{row} * width;
    fill(first, width, A(0));
    return first;
  }

  // Calls body(head, column, the column in the whole row) for each word.
  template <class Body>
  void each_word(Body body) const {
    for (int head = 0; head < heads_; ++head) {
      for (int column = 0; column < args_.width; column += Lane::kColumns) {
        body(head, column, head * args_.width + column);
      }
    }
  }

  // What its user does not read is never loaded.
  Words words(Edge edge, int head, int column) const {
    const auto of = [&](const Operand& rows, int row) {
      return load(rows.at<A>(row, head, 0) + column);
    };
    Words words{of(args_.value, edge.source)};
    if constexpr (kStep != AttendStep::kForward) words.upstream = of(args_.upstream, edge.target);
    if constexpr (Score::kRows) {
      words.source = Score::kKeys ? of(args_.source, edge.source) : words.value;
      words.target = of(args_.target, edge.target);
      if (Score::kAtt)
        words.att = load(static_cast<const A*>(args_.att) + head * args_.width + column);
      if (args_.edge.data) words.source += of(args_.edge, edge.id);
      if (Score::kKeys && args_.edge.data) words.value += of(args_.edge, edge.id);
    }
    return words;
  }

  void look_ahead(int position) const {
    const int row =
        args_.neighbour[lesser(position + kEdgesInBlock / 2, args_.grouping.positions - 1)];
    prefetch((kBySource ? args_.upstream : args_.value).template at<A>(row, 0, 0), columns_);
    if (kBySource) prefetch(summary(row), heads_);
    if (kBySource ? Score::kRows : Score::kKeys || !Score::kRows) {
      const Operand& other = kBySource ? args_.target : args_.source;
      prefetch(other.at<A>(row, 0, 0), Score::kRows ? columns_ : heads_);
    }
  }

  Summary<A>* summary(int target) const {
    return static_cast<Summary<A>*>(args_.summaries) + int64_t{target} * heads_;
  }

  // Takes the group's next edges. Leaves their scores in `weights_`, and for a gradient the scores'
  // slopes and the dot products of the values with the upstream gradient.
  bool next_block(int group) {
    for (count_ = 0; count_ < kEdgesInBlock && position_ < end_; ++position_) {
      look_ahead(position_);
      const int other = guarded_row(args_.neighbour, position_, args_.neighbours());
      const int id = args_.order ? args_.order[position_] : position_;
      if (other < 0 || (args_.mask && !args_.mask[id])) continue;
      const Edge edge = edges_[count_] =
          kBySource ? Edge{group, other, id} : Edge{other, group, id};
      for (int head = 0, at = count_++ * heads_; head < heads_; ++head, ++at) {
        Word terms{}, products{};
        for (int column = 0; column < args_.width; column += Lane::kColumns) {
          const Words w = words(edge, head, column);
          if constexpr (Score::kRows) terms += Score::term(w.source, w.target, w.att, factor_);
          if constexpr (kStep != AttendStep::kForward) products += w.value * w.upstream;
        }
        const A sum = Score::kRows ? Lane::sum(terms) : scalars(edge, head);
        weights_[at] = Score::finish(sum, factor_);
        if constexpr (kStep != AttendStep::kForward) {
          slopes_[at] = Score::slope(sum, factor_), grads_[at] = Lane::sum(products);
        }
      }
    }
    return count_ > 0;
  }

  A scalars(Edge edge, int head) const {
    const A own =
        kBySource ? summary(edge.target)[head].score : scalar(args_.target, edge.target, head);
    return scalar(args_.source, edge.source, head) + own + scalar(args_.edge, edge.id, head);
  }

  // Calls body(edge, head, their place in the block's arrays).
  template <class Body>
  void each_weight(Body body) const {
    for (int e = 0; e < count_; ++e) {
#pragma GCC ivdep
      for (int head = 0; head < heads_; ++head) body(edges_[e], head, e * heads_ + head);
    }
  }

  static void exponentiate(A* values, int count) {
#pragma omp simd
    for (int i = 0; i < count; ++i) values[i] = decay(values[i]);
  }

  void drop(A* values) const {
    if (!args_.seed) return;
    const A scale = args_.kept_scale;
    each_weight([&](Edge edge, int head, int at) {
      values[at] *= dropout_.keeps(edge.id, head) ? scale : 0;
    });
  }

  // Turns the block's scores into its weights, and `grads_` into their gradients.
  void weigh_again() {
    each_weight(
        [&](Edge edge, int head, int at) { weights_[at] -= summary(edge.target)[head].largest; });
    exponentiate(weights_, count_ * heads_);
    each_weight(
        [&](Edge edge, int head, int at) { weights_[at] *= summary(edge.target)[head].share; });
    drop(grads_);
  }

  void forward(int target) {
    A *out = zeroed(args_.out, target, columns_), *largest = of_heads_, *total = largest + heads_;
    A* shrink = total + heads_;
    fill(largest, heads_, kNoScore<A>), fill(total, heads_, A(0));
    while (next_block(target)) {
      convert(largest, heads_, shrink);
      each_weight(
          [&](Edge, int head, int at) { largest[head] = greater(largest[head], weights_[at]); });
      each_weight([&](Edge, int head, int at) { weights_[at] -= largest[head]; });
      for (int head = 0; head < heads_; ++head) shrink[head] -= largest[head];
      exponentiate(weights_, count_ * heads_), exponentiate(shrink, heads_);
      for (int head = 0; head < heads_; ++head) total[head] *= shrink[head];
      each_weight([&](Edge, int head, int at) { total[head] += weights_[at]; });
      drop(weights_);
      each_word([&](int head, int column, int at) {
        Word sum = load(out + at) * shrink[head];
        for (int e = 0; e < count_; ++e)
          sum += weights_[e * heads_ + head] * words(edges_[e], head, column).value;
        Lane::write(out + at, &sum);
      });
    }
    auto* normalisers = static_cast<Normaliser<A>*>(args_.normalisers) + int64_t{target} * heads_;
    for (int head = 0; head < heads_; ++head) {
      normalisers[head] = {largest[head], total[head] == 0 ? 0 : 1 / total[head]};
    }
    each_word([&](int head, int, int at) {
      const Word word = load(out + at) * normalisers[head].share;
      Lane::write(out + at, &word);
    });
  }

  // With g a weight's gradient, it is the sum of weight * g * slope, less the mean of g times the
  // sum of weight * slope.
  void target_gradient(int target) {
    const int width = Score::kRows ? columns_ : heads_;
    A *out = zeroed(args_.target_gradient, target, width), *plain = zeroed(row_, 0, width);
    const auto* normalisers =
        static_cast<Normaliser<A>*>(args_.normalisers) + int64_t{target} * heads_;
    Summary<A>* own = summary(target);
    for (int head = 0; head < heads_; ++head) {
      own[head] = {normalisers[head].largest, normalisers[head].share, 0,
                   Score::kRows ? 0 : scalar(args_.target, target, head)};
    }
    while (next_block(target)) {
      weigh_again();
      each_weight([&](Edge, int head, int at) {
        own[head].mean += weights_[at] == 0 ? 0 : weights_[at] * grads_[at];
      });
      if (!out) continue;
      if constexpr (Score::kRows) {
        each_word([&](int head, int column, int at) {
          Word weighed{}, unweighed{};
          for (int e = 0, i = head; e < count_; ++e, i += heads_) {
            if (weights_[i] == 0) continue;
            const Words w = words(edges_[e], head, column);
            const Word term =
                weights_[i] * slopes_[i] * Score::by_target(w.source, w.target, w.att, factor_);
            weighed += grads_[i] * term, unweighed += term;
          }
          add_to(out + at, weighed), add_to(plain + at, unweighed);
        });
      } else {
        each_weight([&](Edge, int head, int at) {
          const A term = weights_[at] * slopes_[at];
          out[head] += weights_[at] == 0 ? 0 : grads_[at] * term, plain[head] += term;
        });
      }
    }
    if (!out) return;
    if constexpr (Score::kRows) {
      each_word(
          [&](int head, int, int at) { add_to(out + at, -own[head].mean * load(plain + at)); });
    } else {
      for (int head = 0; head < heads_; ++head) out[head] -= own[head].mean * plain[head];
    }
  }

  void source_gradient(int source) {
    A* values = args_.value_gradient ? zeroed(args_.value_gradient, source, columns_)
                                     : zeroed(row_, 0, columns_);
    A* keys = Score::kKeys ? zeroed(args_.source_gradient, source, columns_) : values;
    A *scores = zeroed(of_heads_, 0, heads_), *edges = static_cast<A*>(args_.edge_gradient);
    while (next_block(source)) {
      weigh_again();
      // From here on, `grads_` are those of the scores' sums.
      each_weight([&](Edge edge, int head, int at) {
        const A rise = grads_[at] - summary(edge.target)[head].mean;
        grads_[at] = weights_[at] == 0 ? 0 : weights_[at] * rise * slopes_[at];
        scores[head] += grads_[at];
      });
      if (!Score::kRows && edges) {
        each_weight([&](Edge edge, int head, int at) {
          edges[int64_t{edge.id} * heads_ + head] = grads_[at];
        });
      }
      drop(weights_);
      each_word([&](int head, int column, int at) {
        Word value{}, key{}, att{};
        for (int e = 0, i = head; e < count_; ++e, i += heads_) {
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
      const Word own = load(args_.value.at<A>(source, head, 0) + column);
      add_to(att_sums_ + at, scores[head] * own),
          add_to(att_sums_ + columns_ + at, as_target[head] * own);
    });
  }

  const AttendArgs args_;
  const int heads_, columns_;
  const A factor_;
  A *const att_sums_, *const row_, *const of_heads_, *const weights_, *const slopes_, *const grads_;
  Dropout dropout_;
  Edge edges_[kEdgesInBlock];
  int position_, end_, count_;
};

template <class Lane, class Score, AttendStep kStep>
__attribute__((flatten)) void run_groups(const AttendArgs& args, typename Lane::Scalar* scratch,
                                         int first, int last) {
  Attender<Lane, Score, kStep> attender(args, scratch);
  for (int group = first; group < last; ++group) attender.run(group);
}

template <class Lane, class Score>
void run(const AttendArgs& args, const Context& context) {
  using A = typename Lane::Scalar;
  const Grouping& grouping = args.grouping;
  const int columns = args.heads * args.width;
  const int tasks = task_count((int64_t{grouping.positions} + grouping.groups) * columns,
                               kElementsPerTask, 8 * context.threads);
  const int64_t size = scratch_size(args);
  A* scratch = context.workspace<A>(tasks * size);
  const auto step = args.step == AttendStep::kForward
                        ? run_groups<Lane, Score, AttendStep::kForward>
                    : args.step == AttendStep::kTargetGradient
                        ? run_groups<Lane, Score, AttendStep::kTargetGradient>
                        : run_groups<Lane, Score, AttendStep::kSourceGradient>;
  parallel_for(tasks, context.threads, [&](int64_t task) {
    step(args, scratch + task * size, first_group(grouping, task, tasks),
         first_group(grouping, task + 1, tasks));
  });

  if (args.step != AttendStep::kSourceGradient || !args.att_gradient) return;
  for (int column = 0; column < args.att_rows() * columns; ++column) {
    A sum = 0;
    for (int task = 0; task < tasks; ++task) sum += scratch[task * size + column];
    static_cast<A*>(args.att_gradient)[column] = sum;
  }
}

}  // namespace

void attend(const AttendArgs& args, const Context& context) {
  dispatch_score(args.score, [&](auto score) {
    using Score = decltype(score);
    if (args.dtype == DType::kFloat64) return run<Lane<double, kVectorBytes>, Score>(args, context);
    if (args.dtype != DType::kFloat32) {
      throw std::logic_error("gnnlayers: the CPU attends in float32 and float64 only");
    }
    using Wide = Lane<float, kVectorBytes>;
    args.width % Wide::kColumns ? run<Lane<float, 16>, Score>(args, context)
                                : run<Wide, Score>(args, context);
  });
}

}  // namespace gnnlayers::cpu::GNN_ISA
