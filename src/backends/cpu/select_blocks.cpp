// The keys of a page are a panel of weights to the exact matmul, and the heads of neighbouring tokens of one
// sequence are its inputs.
#include <array>
#include <numeric>

#include "backends/cpu/operators.h"
#include "backends/cpu/sparse_cache.h"

namespace gatefuse::cpu {
namespace {

constexpr int64_t most_scores = int64_t{1} << 20;
constexpr int stretch_blocks = 256;  // of one item of work
static_assert(most_index_values / sparse_head_step <= most_batch_slots);
static_assert(largest_sparse_head <= piece_values);

struct Cut {
  uint32_t bits;  // of the lowest score that is kept
  int ties;       // how many with just that score
};

// No score is negative, so their bits are in their order. Each pass settles a byte.
Cut find_cut(std::span<const float> scores, int top_k) {
  Cut cut{0, top_k};
  for (int shift = 24; shift >= 0; shift -= 8) {
    std::array<int, 256> counts{};
    for (const float score : scores) {
      const uint32_t digit = (bit_cast<uint32_t>(score) ^ cut.bits) >> shift;
      if (digit < counts.size()) ++counts[digit];
    }
    uint32_t digit = 255;
    while (counts[digit] < cut.ties) cut.ties -= counts[digit--];
    cut.bits |= digit << shift;
  }
  return cut;
}

// The tokens that share the table of scores.
struct Turn {
  const Context& context;
  const SelectBlocks& call;
  int64_t first;
  int64_t end;
  float* scores;
  int64_t columns;

  QueryList queries = call.queries.list(call.k_cache);
  const FormatKernels& format = *context.kernels.format(call.k_cache.type);
  int heads = static_cast<int>(call.q.shape[1]);
  int size = static_cast<int>(call.q.columns());
  int most_tokens = std::min(most_batch_slots / heads, 16);  // of a run

  // A token that keeps all its blocks needs no scores.
  int scored_blocks(int64_t token) const {
    return queries.whole_blocks(token) > call.top_k ? queries.whole_blocks(token) : 0;
  }
  bool starts_run(int64_t token) const {
    return (token - first) % most_tokens == 0 || queries.slots[token] != queries.slots[token - 1];
  }

  void score_run(int64_t leader, int first_block) const {
    int blocks = scored_blocks(leader);
    int tokens = 1;
    for (; leader + tokens < end && !starts_run(leader + tokens); ++tokens)
      blocks = std::max(blocks, scored_blocks(leader + tokens));
    const int end_block = std::min(blocks, first_block + stretch_blocks);
    if (first_block >= end_block) return;

    alignas(vector_alignment) float encoded[most_batch_slots][largest_sparse_head];
    const std::byte* inputs[most_batch_slots];
    for (int input = 0; input < tokens * heads; ++input) {
      float buffer[largest_sparse_head];
      const float* head =
          context.view(call.q, call.q.at(leader + input / heads, input % heads), 0, size, buffer);
      format.exact->encoding->encode(head, size, reinterpret_cast<std::byte*>(encoded[input]));
      inputs[input] = reinterpret_cast<const std::byte*>(encoded[input]);
    }
    const CacheRows keys = rows_of(call.k_cache, call.queries, leader, 0);
    const int step = queries.block_tokens;
    const auto last_of = [&](int block) { return (block + 1) * step - 1; };
    const auto rows_from = [&](int block) { return Rows{keys.at(last_of(block)), keys.stride * step}; };
    const int panel_rows = context.kernels.panel_rows;
    for (int block = first_block, count = 0; block < end_block; block += count) {
      const int64_t later_in_page = call.k_cache.shape[1] - 1 - last_of(block) % call.k_cache.shape[1];
      count = static_cast<int>(std::min<int64_t>({panel_rows, end_block - block, later_in_page / step + 1}));
      alignas(vector_alignment) float sums[most_batch_slots * most_panel_rows];
      format.exact->multiply(
          {&format.unpacker, rows_from(block), count, size, rows_from(std::min(block + count, blocks - 1))},
          inputs, tokens * heads, sums);
      for (int token = 0; token < tokens; ++token)
        add_heads(sums + token * heads * panel_rows, count, scores_of(leader + token) + block);
    }
  }

  void add_heads(const float* __restrict sums, int count, float* __restrict totals) const {
    std::fill_n(totals, count, 0);
    for (int head = 0; head < heads; ++head, sums += context.kernels.panel_rows) {
      for (int i = 0; i < count; ++i) totals[i] += sums[i] > 0 ? sums[i] : 0;
    }
  }

  float* scores_of(int64_t token) const { return scores + (token - first) * columns; }

  void choose(int64_t token) const {
    const std::span list(reinterpret_cast<int32_t*>(call.blocks.at(token)), call.top_k + 1);
    const int whole = queries.whole_blocks(token);
    const int kept = std::min(whole, call.top_k);
    std::ranges::fill(list.subspan(kept), -1);
    if (queries.length(token) % queries.block_tokens != 0) list[kept] = whole;
    if (kept == whole) return std::iota(list.begin(), list.begin() + kept, 0);
    const std::span own(scores_of(token), whole);
    Cut cut = find_cut(own, kept);
    for (int block = 0, count = 0; count < kept; ++block) {
      const auto bits = bit_cast<uint32_t>(own[block]);
      if (bits > cut.bits || (bits == cut.bits && cut.ties-- > 0)) list[count++] = block;
    }
  }

  void run() const {
    int most_blocks = 0;
    for (int64_t token = first; token < end; ++token)
      most_blocks = std::max(most_blocks, scored_blocks(token));
    const int64_t stretches = divide_up(most_blocks, stretch_blocks);
    context.team->for_ranges((end - first) * stretches, 1, [&](int64_t begin, int64_t last) {
      for (int64_t item = begin; item < last; ++item) {
        if (const int64_t token = first + item / stretches; starts_run(token))
          score_run(token, static_cast<int>(item % stretches * stretch_blocks));
      }
    });
    context.for_rows(end - first, call.top_k + 4 * int64_t{most_blocks},
                     [&](int64_t row) { choose(first + row); });
  }
};

}  // namespace

void execute(Context& context, const SelectBlocks& operation) {
  context.kernel_name = "panels";
  const SelectBlocks::ScoreTable table = operation.score_table(most_scores);
  float* const scores = context.arena.take<float>(table.size);
  if (context.planning()) return;
  const int64_t tokens = operation.q.shape[0];
  for (int64_t first = 0; first < tokens; first += table.rows())
    Turn{context, operation, first, std::min(first + table.rows(), tokens), scores, table.columns}.run();
}

}  // namespace gatefuse::cpu
