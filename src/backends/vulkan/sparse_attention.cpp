// The two steps of block-sparse attention.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>

#include "backends/vulkan/operators.h"
#include "backends/vulkan/paging.h"

namespace gatefuse::vulkan {
namespace {

constexpr uint32_t threads = 128;
constexpr int64_t filling_groups = 512;  // enough workgroups for a large GPU
constexpr int64_t most_scores = int64_t{1} << 24;

SparseQueries queries_of(const Launcher& launcher, const BlockedQueries& queries, const Tensor& cache) {
  return {paging_of(launcher, cache, queries.page_table), launcher.view(queries.slots).data,
          launcher.view(queries.positions).data, narrow(queries.block_tokens)};
}

}  // namespace

const char* queue(Launcher& launcher, const SelectBlocks& call) {
  const SelectBlocks::ScoreTable table = call.score_table(most_scores);
  const uint32_t heads = narrow(call.q.shape[1]);
  const uint32_t size = narrow(call.q.columns());
  // A thread has a sum for each head of a run's tokens, whose queries take up to 8 KB of shared memory.
  const uint32_t run_tokens = std::max(std::min(16 / heads, 2048 / (heads * size)), 1U);
  const Kernel scoring =
      make_kernel("block_scores", threads, {call.k_cache.type == Type::q8_0, heads, size / 4, run_tokens});
  const Kernel choice = make_kernel("block_choice", launcher.threads_for(256, 256));
  SelectionArguments arguments{.q = launcher.view(call.q),
                               .keys = launcher.view(call.k_cache),
                               .blocks = launcher.view(call.blocks),
                               .queries = queries_of(launcher, call.queries, call.k_cache),
                               .scores = address_of(launcher.arena.take<float>(table.size)),
                               .score_bytes = narrow(4 * table.columns),
                               .top_k = narrow(call.top_k)};
  for (int64_t first = 0; first < call.q.shape[0]; first += table.rows()) {
    const int64_t tokens = std::min(table.rows(), call.q.shape[0] - first);
    const int64_t splits =
        std::min(divide_up(filling_groups, divide_up(tokens, run_tokens)), divide_up(table.columns, threads));
    arguments.first_token = narrow(first);
    arguments.tokens = narrow(tokens);
    arguments.splits = narrow(splits);
    launcher.launch(scoring, arguments, tokens * splits,
                    2.0 * heads * size * static_cast<double>(divide_up(table.columns, splits)));
    launcher.launch(choice, arguments, tokens, 6 * value_work * static_cast<double>(table.columns));
  }
  return "f32";
}

const char* queue(Launcher& launcher, const SparseAttention& call) {
  const uint32_t size = narrow(call.q.columns());
  const uint32_t most_rows = launcher.capabilities.shared_bytes < 32768 ? 8 : 16;
  const uint32_t group_tiles = divide_up(narrow(call.group()), most_rows);
  const uint32_t rows = round_up(divide_up(narrow(call.group()), group_tiles), 4U);
  const int64_t items = call.q.shape[0] * call.k_cache.shape[2] * group_tiles;
  const int64_t worthwhile = std::min(filling_groups / items, divide_up(call.most_keys(), threads));
  const int64_t splits = call.options.batch_invariant ? 1 : std::clamp<int64_t>(worthwhile, 1, 32);
  const double scale = call.options.scale_for(size) * std::numbers::log2e;
  const SparseArguments arguments{
      .q = launcher.view(call.q),
      .k = launcher.view(call.k_cache),
      .v = launcher.view(call.v_cache),
      .blocks = launcher.view(call.blocks),
      .gate = launcher.view(call.gate),
      .result = launcher.view(call.out),
      .queries = queries_of(launcher, call.queries, call.k_cache),
      // Taken without splits too, since a plan also serves fewer tokens.
      .partials = address_of(launcher.arena.take<float>(filling_groups * rows * (size + 4))),
      .kv_heads = narrow(call.k_cache.shape[2]),
      .group = narrow(call.group()),
      .group_tiles = group_tiles,
      .splits = narrow(splits),
      // Below 1e-20, no score within range changes a weight.
      .scale = static_cast<float>(std::clamp<double>(std::abs(scale), 1e-20, FLT_MAX)),
      .query_sign = scale < 0 ? -1.0F : 1.0F};
  const bool is_aligned = std::min(alignment_of(call.k_cache), alignment_of(call.v_cache)) >= 8;
  launcher.launch(
      make_kernel("sparse_attention", threads, {call.k_cache.type == Type::q8_0, is_aligned, rows, size / 4}),
      arguments, items * splits,
      8.0 * rows * size * static_cast<double>(divide_up(call.most_keys(), splits)));
  if (splits > 1) {
    launcher.launch(make_kernel("sparse_merge", largest_sparse_head / 4), arguments, call.q.rows(),
                    size * value_work * arguments.splits);
  }
  return "f32";
}

}  // namespace gatefuse::vulkan
