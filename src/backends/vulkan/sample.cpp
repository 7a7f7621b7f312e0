// Sample in two steps: the first reads all logits once and sums up each tile, and the second finishes each
// row.
#include "backends/vulkan/operators.h"
#include "ops/sample_rules.h"

namespace gatefuse::vulkan {
namespace {

static_assert(largest_tile_count * tile_logits == sampling::largest_vocabulary && most_top_tokens == 32);

SampleTable table_of(const Launcher& launcher, const Tensor& entries, const Tensor& rows) {
  if (!entries) return {};
  return {launcher.view(entries), launcher.view(rows).data, narrow(entries.shape[0])};
}

}  // namespace

const char* queue(Launcher& launcher, const Sample& call) {
  constexpr int tile_words = 8;
  const int64_t rows = call.logits.shape[0];
  const int64_t tiles = divide_up(call.logits.columns(), tile_logits);
  const bool adjusts = call.temperatures && (call.bias || call.mask || call.counts);
  const SampleArguments arguments{
      .logits = launcher.view(call.logits),
      .adjusted =
          launcher.view(adjusts ? launcher.arena.take(Type::f32, {rows, tiles * tile_logits}) : Tensor{}),
      .penalties = launcher.view(call.penalties),
      .top_tokens = launcher.view(call.top_tokens),
      .top_log_probabilities = launcher.view(call.top_log_probabilities),
      .bias = table_of(launcher, call.bias, call.bias_rows),
      .mask = table_of(launcher, call.mask, call.mask_rows),
      .counts = table_of(launcher, call.counts, call.count_rows),
      .temperatures = launcher.view(call.temperatures).data,
      .top_k = launcher.view(call.top_k).data,
      .top_p = launcher.view(call.top_p).data,
      .min_p = launcher.view(call.min_p).data,
      .seeds = launcher.view(call.seeds).data,
      .positions = launcher.view(call.positions).data,
      .tokens = launcher.view(call.tokens).data,
      .log_probabilities = launcher.view(call.log_probabilities).data,
      .tiles = address_of(launcher.arena.take<uint32_t>(rows * tiles * tile_words)),
      .drafts = launcher.view(call.drafts).data,
      .depths = launcher.view(call.depths).data,
      .row_tiles = narrow(tiles)};
  launcher.launch(make_kernel("sample_scan", 32), arguments, rows * tiles, 4 * tile_logits * value_work);
  const uint32_t threads = launcher.threads_for(tiles > 16 ? 1024 : 64, 1024);
  const auto row_work = static_cast<double>(4 * tiles * tile_logits) * value_work;
  launcher.launch(make_kernel("sample_finish", threads, {0}), arguments, rows, row_work);
  if (!call.top_tokens.empty()) {
    launcher.alongside();
    launcher.launch(make_kernel("sample_finish", threads, {1}), arguments, rows, row_work);
  }
  return "tiles";
}

const char* queue(Launcher& launcher, const AcceptDrafts& call) {
  constexpr uint32_t threads = 32;
  const AcceptArguments arguments{.table = launcher.view(call.table),
                                  .chosen = launcher.view(call.chosen),
                                  .counts = table_of(launcher, call.counts, call.count_rows),
                                  .tokens = launcher.view(call.tokens).data,
                                  .draws = launcher.view(call.draws).data,
                                  .starts = launcher.view(call.starts).data,
                                  .rows = launcher.view(call.rows).data,
                                  .next_tokens = launcher.view(call.next_tokens).data,
                                  .token_count = narrow(call.tokens.shape[0]),
                                  .sequences = narrow(call.starts.shape[0]),
                                  .table_rows = narrow(call.table.shape[0])};
  launcher.launch(make_kernel("accept_drafts", threads), arguments, divide_up(arguments.sequences, threads),
                  threads * 16 * value_work);
  return "accept";
}

}  // namespace gatefuse::vulkan
