// Checksums, and a radix sort from the lowest digit. A task owns a run of the keys.
#include <algorithm>
#include <atomic>
#include <cstring>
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
  std::pair<Key*, int32_t*> to{static_cast<Key*>(args.sorted), args.perm}, spare{};
  if (passes > 1) spare = {context.workspace<Key>(count), context.workspace<int32_t>(count)};
  if (passes % 2 == 0) std::swap(to, spare);
  const Key* keys = static_cast<const Key*>(args.keys);
  const int32_t* perm = nullptr;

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
      to.second[position] = perm ? perm[i] : i;
    });
    keys = to.first;
    perm = to.second;
    std::swap(to, spare);
  }
}

}  // namespace

void sort(const SortArgs& args, const Context& context) {
  args.wide ? radix_sort<uint64_t>(args, context) : radix_sort<uint32_t>(args, context);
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

}  // namespace gnnlayers
