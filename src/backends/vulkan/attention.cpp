// Chooses the attention kernel and how its keys are split. The host knows the shapes, but not a cache's
// lengths.
#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <optional>

#include "backends/vulkan/operators.h"
#include "backends/vulkan/paging.h"

namespace gatefuse::vulkan {
namespace {

constexpr int64_t filling_groups = 512;  // enough workgroups for a large GPU
constexpr int64_t most_splits = 64;
constexpr int64_t least_split_keys = 64;  // a smaller cache gets no room for splits
constexpr int64_t invariant_splits = 8;
constexpr int64_t most_partial_rows = 32768;  // more items than fit take turns
static_assert(most_partial_rows / 2 <= most_counters);

struct Tile {
  Kernel kernel;
  uint32_t rows;
  uint32_t keys;
  double speed;  // relative to f32 arithmetic
  const char* name;
  bool joins_splits = false;
};

// Q8_0, or the type of 16-bit keys and values that can be read 16 bytes at a time. F32 stands for all others.
Type cache_type(const Tensor& k, const Tensor& v) {
  const auto has_entries = [](const Tensor& heads) {
    return alignment_of(heads) == 16 && heads.columns() % 8 == 0;
  };
  return k.type == Type::q8_0 || (has_entries(k) && has_entries(v)) ? k.type : Type::f32;
}

Tile matrix_tile(const Capabilities& capabilities, uint32_t size, Type type) {
  const MatrixShape& shape = capabilities.matrix;
  const bool keeps_weights = capabilities.sums_lie_as_left;
  const uint32_t threads = 128;
  uint32_t rows = std::min<uint32_t>(threads / shape.subgroup * shape.m, 64);
  uint32_t keys = capabilities.software ? 16 : 64;
  const auto shared_bytes = [&] {
    return 16 * (std::max(rows, 2 * keys) * (size / 8 + 1) +
                 rows * std::max(keeps_weights ? 0 : keys / 8 + 1, shape.n / 4 + 1)) +
           rows * 8 + 64;
  };
  while (shared_bytes() > capabilities.shared_bytes) (rows > 2 * keys || keys == 16 ? rows : keys) /= 2;
  Kernel kernel =
      make_kernel("attention_matrix", threads,
                  {size, shape.m, shape.n, shape.k, rows / shape.m, keys, static_cast<uint32_t>(type), 1, 0});
  kernel.constants[13] = keeps_weights;
  kernel.constants[15] = kernel.subgroup = shape.subgroup;
  return {kernel, rows, keys, 8, "matrix"};
}

// Four subgroups share their rows. Nothing, if the device has no room for that.
std::optional<Tile> large_matrix_tile(const Capabilities& capabilities, bool latent, Type type) {
  constexpr uint32_t column_subgroups = 4;
  constexpr uint32_t keys = 16;
  const MatrixShape& shape = capabilities.matrix;
  const uint32_t threads = shape.subgroup >= 32 ? 256 : 128;
  const uint32_t rotary_size = latent ? max_rotary_size : 0;
  const uint32_t pitch = (max_head_size + rotary_size) / 8 + 1;
  if (threads > capabilities.most_threads) return {};
  for (uint32_t row_subgroups = std::min(threads / shape.subgroup / column_subgroups, 2U); row_subgroups > 0;
       --row_subgroups) {
    const uint32_t rows = row_subgroups * shape.m;
    const uint32_t own_entries = std::max(keys / 8, shape.n / 4) + keys / 4 + 2;
    const uint32_t entries = std::max(rows * pitch, keys * pitch + column_subgroups * rows * own_entries);
    if (16 * entries + column_subgroups * rows * 8 + 64 > capabilities.shared_bytes) continue;
    Kernel kernel = make_kernel("attention_matrix", threads,
                                {max_head_size, shape.m, shape.n, shape.k, row_subgroups, keys,
                                 static_cast<uint32_t>(type), column_subgroups, rotary_size});
    kernel.constants[15] = kernel.subgroup = shape.subgroup;
    return Tile{kernel, rows, keys, 4, "matrix"};
  }
  return {};
}

// Nothing unless the call decodes from an f16 cache, and has little to read: matrices then have no time to
// pay.
std::optional<Tile> slim_tile(const Launcher& launcher, const AttentionArguments& arguments, Type type,
                              int64_t reach) {
  constexpr int64_t most_sequence_tokens = 4;
  constexpr int64_t longest_reach = 8192;
  constexpr int64_t most_scores = 1 << 20;
  constexpr int64_t most_spread_scores = 1 << 16;
  constexpr uint32_t thread_entries = 4;  // of the keys, and as many of the values
  const Capabilities& capabilities = launcher.capabilities;
  const uint32_t size = std::bit_ceil(std::max({arguments.k.columns, arguments.v.columns, 64U}));
  if (!has_matrix_matmuls(launcher.set) || !capabilities.has_subgroup_arithmetic || arguments.cached == 0 ||
      arguments.latent_q.columns != 0 || type != Type::f16 || size > 256 || reach > longest_reach ||
      arguments.tokens > most_sequence_tokens * arguments.sequences)
    return {};
  const int64_t scores = int64_t{arguments.tokens} * arguments.kv_heads * arguments.group * reach;
  if (scores > most_scores) return {};
  const uint32_t lanes = std::min({size / 8, capabilities.matrix.subgroup, 32U});
  const uint32_t lane_entries = size / 8 / lanes;
  const uint32_t batch = std::max(thread_entries / lane_entries, 1U);
  // Two heads share their reads of the cache, and one spreads a small call more widely.
  const uint32_t rows = scores > most_spread_scores && arguments.group % 2 == 0 ? 2 : 1;
  uint32_t threads =
      capabilities.software ? 32 : std::min(512U / rows, std::bit_floor(capabilities.most_threads));
  while (rows * threads / lanes * (size + 2) * 4 + 64 > capabilities.shared_bytes) threads /= 2;
  Kernel kernel = make_kernel("attention_slim", threads, {rows, lanes, lane_entries, batch});
  kernel.constants[12] = arguments.group;
  kernel.subgroup = capabilities.matrix.subgroup;
  return Tile{kernel, rows, threads / lanes * batch, 0.5, "slim", true};
}

// Keys, values and their weights are not scaled, so all of them can be subnormal in f16.
bool uses_matrices(const Launcher& launcher) {
  return launcher.set == KernelSet::matrix && launcher.capabilities.keeps_subnormals;
}

Tile choose_tile(const Launcher& launcher, const Tensor& k, const Tensor& v, bool latent, bool few_rows) {
  const Capabilities& capabilities = launcher.capabilities;
  const uint32_t size = std::bit_ceil(std::max({narrow(k.columns()), narrow(v.columns()), 64U}));
  const bool large = latent || size > 256;
  const Type type = cache_type(k, v);
  if (uses_matrices(launcher)) {
    if (!large) return matrix_tile(capabilities, size, type);
    if (const auto tile = large_matrix_tile(capabilities, latent, type)) return *tile;
  }
  constexpr uint32_t threads = 128;
  const uint32_t quads = large ? (max_latent_size + max_rotary_size) / 4 : size <= 128 ? 32 : 64;
  const uint32_t most_rows = (capabilities.shared_bytes < 32768 ? 8 : 16) / (large ? 2 : 1);
  const uint32_t rows = few_rows ? std::min(most_rows, 8U) : most_rows;
  return {make_kernel("attention_float", threads,
                      {rows, quads, static_cast<uint32_t>(type == Type::bf16 ? Type::f32 : type), latent}),
          rows, threads, 0.5, "f32"};
}

// With a page table it is that of the widest one, so that the workspace does not depend on the width.
int64_t most_keys(const Tensor& k, const Tensor& page_table) { return page_table ? 1 << 30 : k.shape[1]; }

AttentionArguments arguments_for(const Launcher& launcher, const Tensor& q, const Tensor& k, const Tensor& v,
                                 const Tensor& out, const AttentionOptions& options,
                                 const Tensor& page_table = {}, const Tensor& latent_q = {}) {
  const double scale =
      options.scale_for(q.columns() + (latent_q ? latent_q.columns() : 0)) * std::numbers::log2e;
  narrow(q.shape[1] * q.shape[2]);
  return {.q = launcher.view(q),
          .k = launcher.view(k),
          .v = launcher.view(v),
          .latent_q = launcher.view(latent_q),
          .result = launcher.view(out),
          .paging = paging_of(launcher, k, page_table),
          .tokens = narrow(q.shape[1]),
          .window = narrow(most_keys(k, page_table)),
          .kv_heads = narrow(k.shape[2]),
          .group = narrow(q.shape[2] / k.shape[2]),
          // Below 1e-20, no score within range changes a weight.
          .scale = static_cast<float>(std::clamp<double>(std::abs(scale), 1e-20, FLT_MAX)),
          .query_sign = scale < 0 ? -1.0F : 1.0F,
          .out_scale = 1};
}

const char* queue_attention(Launcher& launcher, AttentionArguments arguments, int64_t batch, const Tensor& k,
                            const Tensor& v, bool invariant, const Tensor& page_table = {}) {
  const int64_t rows = int64_t{arguments.tokens} * arguments.group;
  const int64_t sequences = std::max(arguments.sequences, 1U);
  const int64_t reach =
      std::min(cache_shape(k, page_table).capacity, int64_t{arguments.window} + arguments.tokens);
  const std::optional<Tile> slim =
      invariant ? std::nullopt : slim_tile(launcher, arguments, cache_type(k, v), reach);
  Tile tile =
      slim ? *slim
           : choose_tile(launcher, k, v, arguments.latent_q.columns != 0, invariant || rows <= 8 * sequences);
  constexpr uint32_t merge_threads = 128;
  Kernel merge = make_kernel("attention_merge", merge_threads);
  tile.kernel.constants[plain_constant] = merge.constants[plain_constant] =
      (cache_type(k, v) == Type::f16 || k.type == Type::q8_0) &&
      is_plain({arguments.q, arguments.latent_q, arguments.result, arguments.gate}, {arguments.sinks});
  constexpr size_t paged_constant = 11;
  tile.kernel.constants[paged_constant] = static_cast<bool>(page_table);
  // A cache's list leaves room for a partial tile of each sequence, and of the tokens before them.
  arguments.tiles = narrow(arguments.cached != 0 && !slim ? rows / tile.rows + arguments.sequences + 1
                                                          : divide_up<int64_t>(rows, tile.rows));
  arguments.tile_rows = tile.rows;
  arguments.tile_keys = tile.keys;
  const int64_t heads = batch * arguments.kv_heads;
  const int64_t items = narrow(heads * arguments.tiles);

  const int64_t capacity = most_keys(k, page_table);
  // Splits that find no keys still take their turn on the GPU.
  const int64_t busy_items = heads * std::max(divide_up<int64_t>(rows, tile.rows), sequences);
  int64_t splits =
      invariant ? invariant_splits
                : std::clamp<int64_t>(std::min((slim ? filling_groups / 2 : filling_groups) / busy_items,
                                               reach / tile.keys / (slim ? 1 : 2)),
                                      1, most_splits);
  if (slim) splits = capacity < least_split_keys ? 1 : std::bit_floor(narrow(splits));
  arguments.splits = splits;

  // The room is the same whichever way is taken, so that it also serves fewer tokens.
  const int64_t row_bound = std::min(heads * (rows + 64 * (sequences + 1)), most_partial_rows);
  const int64_t partial_rows =
      !invariant && capacity < least_split_keys ? 0 : std::min(row_bound * most_splits, most_partial_rows);
  const uint32_t quads = divide_up(arguments.v.columns, 4);
  const Wide partials = address_of(launcher.arena.take<float>(partial_rows * quads * 4));
  const Wide summaries = address_of(launcher.arena.take<float>(partial_rows * 2));
  int64_t turn_items = items;
  if (splits > 1) {
    arguments.partials = partials;
    arguments.summaries = summaries;
    if (tile.joins_splits && launcher.counters) arguments.arrivals = launcher.counters();
    turn_items = partial_rows / splits / tile.rows;
  }
  const int64_t split_keys = reach / splits + tile.keys;
  const uint32_t columns = arguments.q.columns + arguments.latent_q.columns + arguments.v.columns;
  const double work = 2.0 * tile.rows * columns * static_cast<double>(split_keys) / tile.speed;
  for (int64_t first = 0; first < items; first += turn_items) {
    const int64_t count = std::min(turn_items, items - first);
    arguments.first_item = first;
    launcher.launch(tile.kernel, arguments, count * splits, work);
    if (splits == 1 || tile.joins_splits) continue;
    launcher.launch(merge, arguments, count * divide_up(tile.rows * quads, merge_threads),
                    merge_threads * 4 * value_work * arguments.splits);
  }
  return tile.name;
}

template <class Cached>
void add_sequences(const Launcher& launcher, const Cached& call, AttentionArguments& arguments) {
  arguments.starts = launcher.view(call.query_starts).data;
  arguments.lengths = launcher.view(call.key_lengths).data;
  arguments.slots = launcher.view(call.slots).data;
  arguments.cached = arguments.causal = 1;
  arguments.sequences = narrow(call.slots.shape[0]);
}

}  // namespace

const char* queue(Launcher& launcher, const Attention& call) {
  AttentionArguments arguments = arguments_for(launcher, call.q, call.k, call.v, call.out, call.options);
  arguments.causal = call.causal;
  arguments.out_scale = call.out_scale;
  return queue_attention(launcher, arguments, call.q.shape[0], call.k, call.v, call.options.batch_invariant);
}

const char* queue(Launcher& launcher, const CachedAttention& call) {
  AttentionArguments arguments = arguments_for(launcher, call.q.repeat(0, 1), call.k_cache, call.v_cache,
                                               call.out.repeat(0, 1), call.options, call.page_table);
  arguments.sinks = launcher.view(call.sinks);
  arguments.gate = launcher.view(with_rank(call.gate, 4));
  add_sequences(launcher, call, arguments);
  if (call.window > 0 && call.window < arguments.window) arguments.window = call.window;
  return queue_attention(launcher, arguments, 1, call.k_cache, call.v_cache, call.options.batch_invariant,
                         call.page_table);
}

const char* queue(Launcher& launcher, const LatentAttention& call) {
  const Tensor k = call.rotary_keys();
  const Tensor v = call.latents();
  AttentionArguments arguments =
      arguments_for(launcher, call.q_rotary.repeat(0, 1), k, v, call.out.repeat(0, 1), call.options,
                    call.page_table, call.q.repeat(0, 1));
  add_sequences(launcher, call, arguments);
  return queue_attention(launcher, arguments, 1, k, v, call.options.batch_invariant, call.page_table);
}

}  // namespace gatefuse::vulkan
