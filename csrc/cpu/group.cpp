// The group kernel: a radix sort from the lowest digit, in which a task owns a run of the keys.
#include <algorithm>
#include <utility>

#include "common/kernels.h"
#include "cpu/parallel.h"

namespace gnnlayers {
namespace {

constexpr int kDigitBits = 11;  // a task's counters and its open output lines stay in the cache
constexpr int kKeysPerTask = 1 << 15;

template <class Key>
void radix_sort(const SortArgs& args, const Context& context) {
  const int64_t count = args.count;
  const int passes = divide_up(args.bits, kDigitBits);
  const int digit_bits = divide_up(args.bits, passes), digits = 1 << digit_bits;
  const int tasks = cpu::task_count(count, kKeysPerTask, context.threads);
  const Key sign = args.bits == sizeof(Key) * 8 ? Key{1} << (args.bits - 1) : 0;
  auto* counters = context.workspace<int32_t>(int64_t{tasks} * digits);

  // Passes alternate between two buffers such that the last one writes the result.
  std::pair<Key*, int32_t*> to{static_cast<Key*>(args.sorted), args.order}, spare{};
  if (passes > 1) spare = {context.workspace<Key>(count), context.workspace<int32_t>(count)};
  if (passes % 2 == 0) std::swap(to, spare);
  const Key* keys = static_cast<const Key*>(args.keys);
  const int32_t* order = nullptr;

  for (int shift = 0; shift < passes * digit_bits; shift += digit_bits) {
    const Key mask = (Key{1} << lesser(digit_bits, args.bits - shift)) - 1;
    const auto for_each_key = [&](auto visit) {
      cpu::parallel_for(tasks, context.threads, [=](int64_t task) {
        for (int64_t i = count * task / tasks, end = count * (task + 1) / tasks; i < end; ++i) {
          visit(i, counters[task * digits + (((keys[i] ^ sign) >> shift) & mask)]);
        }
      });
    };
    std::fill_n(counters, tasks * digits, 0);
    for_each_key([](int64_t, int32_t& counter) { ++counter; });
    for (int digit = 0, start = 0; digit < digits; ++digit) {
      for (int task = 0; task < tasks; ++task) {
        start += std::exchange(counters[task * digits + digit], start);
      }
    }
    for_each_key([=](int64_t i, int32_t& counter) {
      const int32_t position = counter++;
      to.first[position] = keys[i];
      to.second[position] = order ? order[i] : i;
    });
    keys = to.first;
    order = to.second;
    std::swap(to, spare);
  }
}

}  // namespace

void sort(const SortArgs& args, const Context& context) {
  args.wide ? radix_sort<uint64_t>(args, context) : radix_sort<uint32_t>(args, context);
}

void segment(const int32_t* sorted, const Grouping& grouping, const Context& context) {
  const int64_t bounds = int64_t{grouping.groups} + 1;
  const int tasks = cpu::task_count(bounds + grouping.positions, kKeysPerTask, context.threads);
  cpu::parallel_for(tasks, context.threads, [&](int64_t task) {
    const uint32_t first = bounds * task / tasks, last = bounds * (task + 1) / tasks;
    int position = first_position(sorted, grouping.positions, first);
    for (uint32_t group = first; group < last; ++group) {
      while (position < grouping.positions && static_cast<uint32_t>(sorted[position]) < group) {
        ++position;
      }
      grouping.offsets[group] = position;
    }
  });
}

}  // namespace gnnlayers
