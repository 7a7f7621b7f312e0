// An item of work copies a piece of a token's listed keys and values side by side, and runs the dense kernel
// over them for one group of heads. The pieces are fixed, so a token's bits never follow its batch.
#include <atomic>
#include <cfloat>
#include <cstring>
#include <numbers>

#include "backends/cpu/operators.h"
#include "backends/cpu/sparse_cache.h"

namespace gatefuse::cpu {
namespace {

constexpr int piece_keys = 256;  // whose copies stay in the second-level cache
constexpr int64_t turn_items = 512;
static_assert(largest_sparse_group <= most_tile_rows / 2);

struct Scratch {
  std::byte* keys;
  std::byte* values;
  float* floats;
};

struct Call {
  Context& context;
  const SparseAttention& call;

  QueryList queries = call.queries.list(call.k_cache);
  int size = static_cast<int>(call.q.columns());
  int group = static_cast<int>(call.group());
  int64_t kv_heads = call.k_cache.shape[2];
  int64_t row_bytes = call.k_cache.row_bytes();
  int64_t pieces = divide_up(call.most_keys(), piece_keys);
  // Below 1e-20, no score within range changes a weight.
  float scale = static_cast<float>(
      std::clamp<double>(std::abs(call.options.scale_for(size)) * std::numbers::log2e, 1e-20, FLT_MAX));
  int64_t turn_tokens = std::min(divide_up(turn_items, kv_heads* pieces), call.q.shape[0]);
  float* partials = context.arena.take<float>(turn_tokens * call.q.shape[1] * pieces * (size + 2));

  // Holds the weighted values, the peak score and the sum of the weights.
  float* partial(int64_t token, int64_t head, int64_t piece) const {
    return partials + ((token % turn_tokens * call.q.shape[1] + head) * pieces + piece) * (size + 2);
  }
  int listed_keys(int64_t token) const { return queries.listed_keys(token, call.blocks.columns()); }

  // Gives the count of keys.
  int gather(int64_t token, int64_t kv_head, int first, const Scratch& scratch) const {
    const CacheRows keys = rows_of(call.k_cache, call.queries, token, kv_head);
    const CacheRows values = rows_of(call.v_cache, call.queries, token, kv_head);
    const auto* blocks = reinterpret_cast<const int32_t*>(call.blocks.at(token));
    const int length = queries.length(token);
    const int end = std::min(first + piece_keys, listed_keys(token));
    int count = 0;
    for (int index = first; index < end; ++index) {
      const int position = queries.listed_position(blocks, index, length);
      if (position < 0) continue;
      std::memcpy(scratch.keys + count * row_bytes, keys.at(position), row_bytes);
      std::memcpy(scratch.values + count * row_bytes, values.at(position), row_bytes);
      ++count;
    }
    return count;
  }

  void attend(int64_t token, int64_t kv_head, int piece, const Scratch& scratch) const {
    if (piece * piece_keys >= listed_keys(token)) return;
    const int keys = gather(token, kv_head, piece * piece_keys, scratch);
    static constexpr int32_t only_page = 0;
    const int stride = scratch_stride(size);
    AttentionTile tile{.rows = group,
                       .size = size,
                       .value_size = size,
                       .stride = stride,
                       .scale = scale,
                       .key_type = call.k_cache.type,
                       .k = {scratch.keys, 0, row_bytes, &only_page, 1, 31},
                       .v = {scratch.values, 0, row_bytes, &only_page, 1, 31},
                       .values = scratch.floats,
                       .scratch = scratch.floats + group * stride};
    for (int row = 0; row < group; ++row) {
      float* query = tile.values + row * stride;
      context.load(call.q, call.q.at(token, kv_head * group + row), 0, size, query);
      if (call.options.scale_for(size) < 0) std::transform(query, query + size, query, std::negate());
      tile.ends[row] = keys;
    }
    const AttentionKernels& kernels = *context.kernels.attention;
    (group <= kernels.most_single_rows ? kernels.attend_singly : kernels.attend)(tile);
    for (int row = 0; row < group; ++row) {
      float* summary =
          std::copy_n(tile.values + row * stride, size, partial(token, kv_head * group + row, piece));
      summary[0] = tile.peaks[row];
      summary[1] = tile.totals[row];
    }
  }

  void merge(int64_t token, int64_t head) const {
    const int used = divide_up(listed_keys(token), piece_keys);
    float peak = no_peak;
    for (int piece = 0; piece < used; ++piece) peak = std::max(peak, partial(token, head, piece)[size]);
    alignas(vector_alignment) float values[largest_sparse_head] = {};
    float total = 0;
    for (int piece = 0; piece < used; ++piece) {
      const float* part = partial(token, head, piece);
      const float factor = std::exp2((part[size] - peak) * scale);
      total += factor * part[size + 1];
      context.kernels.accumulate(part, factor, size, values);
    }
    const float factor = total == 0 ? 0 : 1 / total;
    for (int i = 0; i < size; ++i) values[i] *= factor;
    alignas(vector_alignment) float gated[largest_sparse_head] = {};
    if (call.gate) {
      context.load(call.gate, call.gate.at(token, head), 0, size, gated);
      context.kernels.activate({ActivationKind::glu}, values, round_up(size, context.kernels.panel_rows),
                               gated);
    }
    context.store(call.out, call.out.at(token, head), 0, size, call.gate ? gated : values);
  }

  void run() const {
    const int64_t copy_bytes = piece_keys * row_bytes;
    const int64_t floats = (group + AttentionTile::scratch_rows(group)) * scratch_stride(size);
    std::byte* const copies = context.arena.take<std::byte>(context.threads * 2 * copy_bytes);
    float* const memory = context.arena.take<float>(context.threads * floats);
    if (context.planning()) return;
    const int64_t heads = call.q.shape[1];
    for (int64_t first = 0; first < call.q.shape[0]; first += turn_tokens) {
      const int64_t tokens = std::min(turn_tokens, call.q.shape[0] - first);
      const int64_t items = tokens * kv_heads * pieces;
      std::atomic<int64_t> next = 0;
      context.team->for_ranges(
          std::min<int64_t>(context.threads, items), 1, [&](int64_t worker, int64_t /*end*/) {
            std::byte* const own = copies + worker * 2 * copy_bytes;
            // Neighbouring tokens choose many of the same blocks, so they follow each other.
            for (int64_t item = next++; item < items; item = next++) {
              attend(first + item % tokens, item / tokens / pieces, static_cast<int>(item / tokens % pieces),
                     {own, own + copy_bytes, memory + worker * floats});
            }
          });
      context.for_rows(tokens * heads, pieces * size,
                       [&](int64_t row) { merge(first + row / heads, row % heads); });
    }
  }
};

}  // namespace

void execute(Context& context, const SparseAttention& operation) {
  context.kernel_name = "gathered tiles";
  Call{context, operation}.run();
}

}  // namespace gatefuse::cpu
