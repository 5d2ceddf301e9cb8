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

// Scalars are worked on a word of heads at a time, and the last word is filled up with zeros.
template <class A>
using HeadLane = Lane<A, 16>;

template <class A>
int padded_heads(const AttendArgs& args) {
  return divide_up(args.heads, HeadLane<A>::kColumns) * HeadLane<A>::kColumns;
}

// A task's accumulators: three rows, of which the first two are its part of the gradient of `att`;
// three for each head; and six for each edge of a block and head.
template <class A>
int64_t scratch_size(const AttendArgs& args) {
  const int64_t rows = int64_t{3} * args.heads * args.width;
  return divide_up(rows + (3 + int64_t{6} * kEdgesInBlock) * padded_heads<A>(args), 16) * 16 + 16;
}

template <class Lane, class Score, AttendStep kStep>
class Attender {
  using A = typename Lane::Scalar;
  using Word = typename Lane::Word;
  using Heads = typename HeadLane<A>::Word;
  static constexpr int kHeads = HeadLane<A>::kColumns;
  static constexpr bool kForward = kStep == AttendStep::kForward;
  static constexpr bool kBySource = kStep == AttendStep::kSourceGradient;

  // On the CPU a target's summaries are four rows of heads, in the order of `Summary`.
  enum Field { kLargest, kShare, kMean, kOwnScore };

  struct Edge {
    int source, target, id;
    const A *value, *upstream;
  };

  // One word of an edge's rows.
  struct Words {
    Word value, source, target, att, upstream;
  };

 public:
  Attender(const AttendArgs& args, A* scratch)
      : args_(args),
        heads_(args.heads),
        padded_(padded_heads<A>(args)),
        columns_(args.heads * args.width),
        factor_(args.factor),
        att_sums_(scratch),
        row_(att_sums_ + 2 * columns_),
        of_heads_(row_ + columns_),
        weights_(of_heads_ + 3 * padded_),
        slopes_(weights_ + kEdgesInBlock * padded_),
        grads_(slopes_ + kEdgesInBlock * padded_),
        largest_(grads_ + kEdgesInBlock * padded_),
        shares_(largest_ + kEdgesInBlock * padded_),
        means_(shares_ + kEdgesInBlock * padded_) {
    if (args.seed) dropout_ = args.dropout_of(*args.seed);
    fill(scratch, scratch_size<A>(args), A(0));
  }

  void run(int group) {
    position_ = args_.grouping.offsets[group], end_ = args_.grouping.offsets[group + 1];
    if constexpr (kForward) forward(group);
    if constexpr (kStep == AttendStep::kTargetGradient) target_gradient(group);
    if constexpr (kBySource) source_gradient(group);
  }

 private:
  static Word load(const A* from) { return Lane::read(from).at[0]; }
  static void add_to(A* to, Word word) { word += load(to), Lane::write(to, &word); }

  static Heads get(const A* from) { return HeadLane<A>::read(from).at[0]; }
  static void put(A* to, Heads word) { HeadLane<A>::write(to, &word); }

  // A word of a row of scalars that is not padded.
  Heads scalars(const A* row, int64_t stride, int head) const {
    if (stride == 1 && head + kHeads <= heads_) return get(row + head);
    Heads word;
    GNN_UNROLL
    for (int i = 0; i < kHeads; ++i) word[i] = head + i < heads_ ? row[(head + i) * stride] : 0;
    return word;
  }

  Heads scalars(const Operand& operand, int row, int head) const {
    return operand.data ? scalars(operand.at<A>(row, 0, 0), operand.outer_stride, head) : Heads{};
  }

  A* summary(int target, Field field) const {
    return static_cast<A*>(args_.summaries) + (int64_t{target} * 4 + field) * heads_;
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

  // Calls body(edge, the first head of a word, their place in the block's arrays).
  template <class Body>
  void each_heads(Body body) const {
    for (int e = 0; e < count_; ++e) {
      for (int head = 0; head < padded_; head += kHeads) body(edges_[e], head, e * padded_ + head);
    }
  }

  // Calls body(place) for the block's arrays, and on to the end of a whole vector.
  template <class Body>
  void each_place(Body body) const {
    for (int first = 0, count = count_ * padded_; first < count; first += kEdgesInBlock) {
#pragma omp simd
      for (int i = 0; i < kEdgesInBlock; ++i) body(int64_t{first} + i);
    }
  }

  // What its user does not read is never loaded.
  Words words(const Edge& edge, int head, int column) const {
    const auto of = [&](const Operand& rows, int row) {
      return load(rows.at<A>(row, head, 0) + column);
    };
    Words words{load(edge.value + head * args_.value.outer_stride + column)};
    if constexpr (!kForward) {
      words.upstream = load(edge.upstream + head * args_.upstream.outer_stride + column);
    }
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
    const int row = args_.neighbour[lesser(position + kEdgesInBlock, args_.grouping.positions - 1)];
    prefetch((kBySource ? args_.upstream : args_.value).template at<A>(row, 0, 0), columns_);
    if (kBySource) prefetch(summary(row, kLargest), 4 * heads_);
    if (kBySource ? Score::kRows : Score::kKeys || !Score::kRows) {
      const Operand& other = kBySource ? args_.target : args_.source;
      prefetch(other.at<A>(row, 0, 0), Score::kRows ? columns_ : heads_);
    }
  }

  // Takes the group's next edges. Leaves their scores in `weights_`, and for a gradient the scores'
  // slopes and the dot products of the values with the upstream gradient.
  bool next_block(int group) {
    for (count_ = 0; count_ < kEdgesInBlock && position_ < end_; ++position_) {
      look_ahead(position_);
      const int other = guarded_row(args_.neighbour, position_, args_.neighbours());
      const int id = args_.order ? args_.order[position_] : position_;
      if (other < 0 || (args_.mask && !args_.mask[id])) continue;
      const int source = kBySource ? group : other, target = kBySource ? other : group;
      const A* upstream = kForward ? nullptr : args_.upstream.at<A>(target, 0, 0);
      edges_[count_] = {source, target, id, args_.value.at<A>(source, 0, 0), upstream};
      take_sums(edges_[count_], count_ * padded_);
      ++count_;
    }
    each_place([weights = weights_, slopes = slopes_, factor = factor_](int64_t at) {
      if constexpr (!kForward) slopes[at] = Score::slope(weights[at], factor);
      weights[at] = Score::finish(weights[at], factor);
    });
    return count_ > 0;
  }

  void take_sums(const Edge& edge, int at) {
    for (int head = 0; head < padded_; head += kHeads) {
      Heads sums{}, grads{};
      if constexpr (Score::kRows || !kForward) {
        Word terms[kHeads] = {}, products[kHeads] = {};
        for (int column = 0; column < args_.width; column += Lane::kColumns) {
          GNN_UNROLL
          for (int i = 0; i < kHeads; ++i) {
            if (head + i >= heads_) break;
            const Words w = words(edge, head + i, column);
            if constexpr (Score::kRows) terms[i] += Score::term(w.source, w.target, w.att, factor_);
            if constexpr (!kForward) products[i] += w.value * w.upstream;
          }
        }
        if constexpr (Score::kRows) sums = totals(terms);
        if constexpr (!kForward) grads = totals(products);
      }
      if constexpr (!Score::kRows) {
        const Heads own = kBySource ? scalars(summary(edge.target, kOwnScore), 1, head)
                                    : scalars(args_.target, edge.target, head);
        sums = scalars(args_.source, edge.source, head) + own + scalars(args_.edge, edge.id, head);
      }
      put(weights_ + at + head, sums);
      if constexpr (!kForward) put(grads_ + at + head, grads);
    }
  }

  // The sum of each head's word.
  static Heads totals(const Word* words) {
    Heads a = Lane::folded(words[0]), b = Lane::folded(words[1]);
    if constexpr (kHeads == 2) {
      return Heads{a[0], b[0]} + Heads{a[1], b[1]};
    } else {
      const Heads c = Lane::folded(words[2]), d = Lane::folded(words[3]);
      a = Heads{a[0], b[0], a[1], b[1]} + Heads{a[2], b[2], a[3], b[3]};
      b = Heads{c[0], d[0], c[1], d[1]} + Heads{c[2], d[2], c[3], d[3]};
      return Heads{a[0], a[1], b[0], b[1]} + Heads{a[2], a[3], b[2], b[3]};
    }
  }

  void drop(A* values) const {
    if (!args_.seed) return;
    const A scale = args_.kept_scale;
    each_heads([&](const Edge& edge, int head, int at) {
      Heads kept;
      GNN_UNROLL
      for (int i = 0; i < kHeads; ++i) kept[i] = dropout_.keeps(edge.id, head + i);
      put(values + at, get(values + at) * (kept * scale));
    });
  }

  // Turns the block's scores into its weights, and `grads_` into their gradients.
  void weigh_again() {
    each_heads([&](const Edge& edge, int head, int at) {
      put(largest_ + at, scalars(summary(edge.target, kLargest), 1, head));
      put(shares_ + at, scalars(summary(edge.target, kShare), 1, head));
      if (kBySource) put(means_ + at, scalars(summary(edge.target, kMean), 1, head));
    });
    each_place([weights = weights_, largest = largest_, shares = shares_](int64_t at) {
      weights[at] = decay(weights[at] - largest[at]) * shares[at];
    });
    drop(grads_);
  }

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
    auto* normalisers = static_cast<Normaliser<A>*>(args_.normalisers) + int64_t{target} * heads_;
    for (int head = 0; head < heads_; ++head) {
      normalisers[head] = {largest[head], total[head] == 0 ? 0 : 1 / total[head]};
    }
    each_word([&](int head, int, int at) {
      Word word = load(out + at) * normalisers[head].share;
      if (args_.bias) word += load(static_cast<const A*>(args_.bias) + at);
      Lane::write(out + at, &word);
    });
  }

  // With g a weight's gradient, it is the sum of weight * g * slope, less the mean of g times the
  // sum of weight * slope.
  void target_gradient(int target) {
    A *mean = zeroed(of_heads_, 0, 3 * padded_), *weighed = mean + padded_;
    A* plain = Score::kRows ? zeroed(row_, 0, columns_) : weighed + padded_;
    A* out = zeroed(args_.target_gradient, target, Score::kRows ? columns_ : heads_);
    const auto* normalisers =
        static_cast<Normaliser<A>*>(args_.normalisers) + int64_t{target} * heads_;
    for (int head = 0; head < heads_; ++head) {
      summary(target, kLargest)[head] = normalisers[head].largest;
      summary(target, kShare)[head] = normalisers[head].share;
      const bool scored = !Score::kRows && args_.target.data;
      summary(target, kOwnScore)[head] = scored ? *args_.target.at<A>(target, head, 0) : 0;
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

  void source_gradient(int source) {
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
      const Word own = load(args_.value.at<A>(source, head, 0) + column);
      add_to(att_sums_ + at, scores[head] * own),
          add_to(att_sums_ + columns_ + at, as_target[head] * own);
    });
  }

  const AttendArgs args_;
  const int heads_, padded_, columns_;
  const A factor_;
  A *const att_sums_, *const row_, *const of_heads_, *const weights_, *const slopes_, *const grads_;
  A *const largest_, *const shares_, *const means_;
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

// The values' dot products with `att`.
template <class Lane>
void write_scalars(const AttendArgs& args, int first, int last) {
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
void run(const AttendArgs& args, const Context& context) {
  using A = typename Lane::Scalar;
  const Grouping& grouping = args.grouping;
  const int columns = args.heads * args.width;
  const int tasks = task_count((int64_t{grouping.positions} + grouping.groups) * columns,
                               kElementsPerTask, 8 * context.threads);
  if (args.step == AttendStep::kForward && args.scalars) {
    parallel_for(tasks, context.threads, [&](int64_t task) {
      write_scalars<Lane>(args, args.value.rows * task / tasks,
                          args.value.rows * (task + 1) / tasks);
    });
  }
  const int64_t size = scratch_size<A>(args);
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

void attend(const AttendArgs& given, const Context& context) {
  const AttendArgs args = given.reading_scalars();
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
