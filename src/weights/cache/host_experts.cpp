#include "weights/cache/host_experts.h"

#include <cstring>

#include "backends/devices.h"
#include "weights/cache/layout.h"

namespace gatefuse::weights {
namespace {

// Longer than the time between two layers, since waking a thread takes longer than an expert does.
constexpr std::chrono::milliseconds spin_time{3};

void run_on_pool(void* pool, int threads, void (*task)(void*), void* argument) {
  Team(*static_cast<ThreadPool*>(pool)).for_ranges(threads, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    task(argument);
  });
}

}  // namespace

HostExperts::HostExperts(const Catalog& catalog, int tokens, int threads, Arithmetic arithmetic)
    : arithmetic_(arithmetic),
      pool_(threads, {}, spin_time),
      cpu_(open_device("cpu", {.threads = threads, .foreign_threads = {run_on_pool, &pool_}})) {
  for (const MoeBlock& block : catalog.feed_forwards) {
    if (can_be_cached(block))
      workspace_bytes_ = std::max(workspace_bytes_, cpu_->plan(operation(block, {tokens})).workspace_bytes);
  }
  workspace_ = cpu_->reserve(workspace_bytes_);
}

MoeExperts HostExperts::operation(const MoeBlock& block, const HostRows& rows) const {
  const Experts& experts = block.weights.experts;
  const int64_t top_k = block.weights.routing.top_k;
  return {Tensor::dense(rows.x, Type::f32, {rows.tokens, experts.hidden_size()}),
          experts,
          Tensor::dense(rows.ids, Type::i32, {rows.tokens, top_k}),
          Tensor::dense(rows.weights, Type::f32, {rows.tokens, top_k}),
          Tensor::dense(rows.sums, rows.sum_type, {rows.tokens, experts.hidden_size()}),
          arithmetic_};
}

void HostExperts::compute(const MoeBlock& block, const HostRows& rows) {
  const MoeExperts experts = operation(block, rows);
  const float scale = block.norm_weight ? block.residual_scale : 1;
  for (int64_t choice = 0; choice < rows.tokens * block.weights.routing.top_k; ++choice) {
    if (rows.places[choice] >= 0) rows.ids[choice] = -1;
    rows.weights[choice] *= scale;
  }
  const std::lock_guard lock(mutex_);
  if (block.norm_weight)
    cpu_->run(ResidualNorm{.x = experts.x, .out = experts.x, .weight = block.norm_weight, .eps = block.eps},
              {});
  cpu_->run(experts, {nullptr, workspace_.get(), workspace_bytes_});
}

void HostExperts::copy(std::span<const Copy> copies) {
  constexpr size_t piece_bytes = size_t{64} << 10;
  std::vector<Copy> pieces;
  for (const auto& [to, from, bytes] : copies) {
    for (size_t done = 0; done < bytes; done += piece_bytes) {
      pieces.push_back({static_cast<std::byte*>(to) + done, static_cast<const std::byte*>(from) + done,
                        std::min(piece_bytes, bytes - done)});
    }
  }
  Team(pool_).for_ranges(std::ssize(pieces), 1, [&](int64_t begin, int64_t end) {
    for (const auto& [to, from, bytes] : std::span(pieces).subspan(begin, end - begin))
      std::memcpy(to, from, bytes);
  });
}

void HostExperts::map_pages(std::span<const std::byte> range) {
  constexpr int64_t page_bytes = 4096;
  Team(pool_).for_ranges(divide_up(std::ssize(range), page_bytes), 512, [&](int64_t begin, int64_t end) {
    const volatile std::byte* bytes = range.data();
    for (int64_t page = begin; page < end; ++page) {
      [[maybe_unused]] const std::byte first = bytes[page * page_bytes];
    }
  });
}

}  // namespace gatefuse::weights
