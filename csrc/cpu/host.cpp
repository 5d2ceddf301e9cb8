#include "cpu/host.h"

#include <atomic>
#include <cstring>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/parallel.h"

namespace gnnlayers::cpu {
namespace {

// A bijection that spreads each input bit over the word, so one changed word always shows.
uint64_t mix(uint64_t word, uint64_t position) {
  word = (word + position * 0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9;
  word = (word ^ (word >> 32)) * 0x94d049bb133111eb;
  return word ^ (word >> 29);
}

}  // namespace

bool threaded() {
#ifdef _OPENMP
  return true;
#else
  return false;
#endif
}

uint64_t checksum(const void* data, int64_t bytes, int threads) {
  constexpr int64_t kWordsPerTask = 1 << 15;
  const auto* first = static_cast<const char*>(data);
  const int64_t words = bytes / 8;
  uint64_t rest = 0;
  if (bytes % 8) std::memcpy(&rest, first + words * 8, bytes % 8);
  std::atomic<uint64_t> total{mix(rest, words)};
  parallel_for(divide_up(words, kWordsPerTask), threads, [&](int64_t task) {
    uint64_t sum = 0;
    for (int64_t i = task * kWordsPerTask; i < lesser(words, (task + 1) * kWordsPerTask); ++i) {
      uint64_t word;
      std::memcpy(&word, first + i * 8, 8);
      sum += mix(word, i);
    }
    total += sum;
  });
  return total;
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & -kHugePage;
  const uintptr_t last = (reinterpret_cast<uintptr_t>(data) + bytes) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace gnnlayers::cpu
