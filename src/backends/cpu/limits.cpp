#include "backends/cpu/limits.h"

#include <algorithm>
#include <chrono>
#include <cstring>

namespace gatefuse::cpu {
namespace {

// Items a second.
template <class Body>
double best_rate(Team& team, int64_t items, const Body& body) {
  double best = 0;
  for (int attempt = 0; attempt < 8; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    team.for_ranges(items, 1, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) body(item);
    });
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(items) / elapsed.count());
  }
  return best;
}

}  // namespace

Limits measure_limits(Device& device, const KernelSet& kernels, ThreadPool& pool) {
  constexpr size_t item_bytes = size_t{1} << 20;
  // Many cores have many caches, of which cache_bytes is one.
  const size_t wanted = std::max(8 * device.info().cache_bytes, 32 * item_bytes * pool.threads());
  const auto items = static_cast<int64_t>(std::clamp<size_t>(wanted / item_bytes, 256, 2048));
  const Handle memory = device.allocate(items * item_bytes);
  auto* data = static_cast<std::byte*>(memory.get());
  Team team(pool);
  // Pages that were never written would all be one page of zeros.
  team.for_ranges(items, 1, [&](int64_t begin, int64_t end) {
    std::memset(data + begin * item_bytes, 1, (end - begin) * item_bytes);
  });

  Limits limits;
  std::atomic<uint32_t> checksum{0};
  limits.read_bytes_per_second = item_bytes * best_rate(team, items, [&](int64_t item) {
                                   checksum ^= kernels.read_memory(data + item * item_bytes, item_bytes);
                                 });
  constexpr int rounds = 20000;
  const MatmulUnit& unit = *(kernels.bulk != nullptr ? kernels.bulk : kernels.fast);
  limits.operations_per_second = static_cast<double>(unit.multiply_in_registers(rounds)) *
                                 best_rate(team, int64_t{64} * pool.threads(),
                                           [&](int64_t /*item*/) { unit.multiply_in_registers(rounds); });
  return limits;
}

}  // namespace gatefuse::cpu
