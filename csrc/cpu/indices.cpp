// Small jobs on index vectors: copying, checksums, adding loops, and a radix sort from the lowest
// digit. A task owns a run of the keys.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>
#include <vector>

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

void copy_indices(const CopyArgs& args, const Context& context) {
  const int64_t length = args.length;
  const int parts = cpu::task_count(length, 4 * kKeysPerTask, context.threads);
  std::vector<unsigned> ends(args.count * parts);
  cpu::parallel_for(parts, context.threads, [&](int64_t part) {
    for (int k = 0; k < args.count; ++k) {
      const CopiedIndex index = args.indices[k];
      unsigned end = 0;
      for (int64_t i = length * part / parts, last = length * (part + 1) / parts; i < last; ++i) {
        const int64_t value = index[i];
        index.copy[i] = value, end = greater(end, end_of(value));
      }
      ends[k * parts + part] = end;
    }
  });
  for (size_t i = 0; i < ends.size(); ++i)
    args.ends[i / parts] = greater(args.ends[i / parts], ends[i]);
}

void checksum(const ChecksumArgs& args, const Context& context) {
  constexpr int64_t kWordsPerTask = 1 << 15;
  const auto* first = static_cast<const char*>(args.data);
  const int64_t bytes = args.bytes, words = bytes / 8;
  uint64_t rest = 0;
  if (bytes % 8) std::memcpy(&rest, first + words * 8, bytes % 8);
  std::atomic<uint64_t> total{mix(rest, words)};
  cpu::parallel_for(divide_up(words, kWordsPerTask), context.threads, [&](int64_t task) {
    uint64_t sum = 0;
    for (int64_t i = task * kWordsPerTask; i < lesser(words, (task + 1) * kWordsPerTask); ++i) {
      uint64_t word;
      std::memcpy(&word, first + i * 8, 8);
      sum += mix(word, i);
    }
    total += sum;
  });
  *args.result = total;
}

void add_loops(const LoopArgs& args, const Context&) {
  for (int i = 0; i < args.count; ++i) args.write(i);
}

}  // namespace gnnlayers
