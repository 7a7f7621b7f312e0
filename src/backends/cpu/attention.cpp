// Every attention operator is a list of sequences. A sequence has a row for each query and each head of a
// group, so that the group shares its reads of the keys. An item of work is a tile of these rows, for one key
// head and one split of the keys. How a call is cut up never depends on the threads.
#include <atomic>
#include <bit>
#include <cfloat>
#include <numbers>

#include "backends/cpu/attention_kernels.h"
#include "backends/cpu/operators.h"
#include "base/interruption.h"

namespace gatefuse::cpu {
namespace {

constexpr int64_t wanted_items = 64;  // a call with fewer splits its keys
constexpr int64_t most_split_rows = 48;

struct Sequence {
  int64_t batch, first_token, queries;  // in q and out
  int32_t slot;
  int64_t keys;
  int64_t tiles, splits, first_item, first_partial;
};

struct Item {
  const Sequence& sequence;
  int64_t kv_head, first_row, rows, split;
};

// The result of one row for some of its keys.
struct Partial {
  float peak, total;
  float* values;
};

// Any of the operators, with q and out as [batch, token, head, size].
struct Call {
  Context& context;
  Tensor q, k, v, out, sinks;
  AttentionOptions options;
  bool causal = true;
  int64_t window = 0;
  float out_scale = 1;
  Tensor page_table;
  Tensor q_rotary;  // optional: what follows q in a query

  int size = static_cast<int>(k.columns());
  int value_size = static_cast<int>(v.columns());
  int larger_size = std::max(size, value_size);
  int stride = scratch_stride(larger_size);
  int64_t kv_heads = k.shape[2];
  int64_t group = q.shape[2] / kv_heads;
  // Below 1e-20, no score within range changes a weight.
  float scale = static_cast<float>(
      std::clamp<double>(std::abs(options.scale_for(size)) * std::numbers::log2e, 1e-20, FLT_MAX));
  // A tile stays in the second-level cache.
  int64_t tile_rows = most_tile_rows / (larger_size > 256 ? 4 : larger_size > 128 ? 2 : 1);
  // Large heads come with few key heads, and each key is much work.
  int64_t shortest_split = larger_size > 256 ? 64 : 512;
  int64_t most_rows = std::min(tile_rows, q.shape[1] * group);
  int64_t partial_rows = std::min(most_rows, most_split_rows);
  float* partials = nullptr;  // [wanted_items, partial_rows, value_size + 2]

  std::pair<int64_t, int64_t> visible_keys(const Sequence& sequence, int64_t query) const {
    const int64_t end =
        causal ? std::max<int64_t>(sequence.keys - sequence.queries + query + 1, 0) : sequence.keys;
    return {window == 0 ? 0 : std::max<int64_t>(end - window, 0), end};
  }

  std::byte* row_in(const Tensor& tensor, const Item& item, int64_t row) const {
    return tensor.at(item.sequence.batch, item.sequence.first_token + (item.first_row + row) / group,
                     head_of(item, row));
  }
  int64_t head_of(const Item& item, int64_t row) const {
    return item.kv_head * group + (item.first_row + row) % group;
  }

  CacheRows rows_in(const Tensor& cache, const Item& item) const {
    const int32_t& slot = item.sequence.slot;
    return {.data = cache.at(0, 0, item.kv_head),
            .page_stride = cache.strides[0],
            .stride = cache.strides[1],
            .pages = page_table ? reinterpret_cast<const int32_t*>(page_table.at(slot)) : &slot,
            .pool_pages = static_cast<uint32_t>(cache.shape[0]),
            .page_shift = page_table ? std::countr_zero(static_cast<uint64_t>(cache.shape[1])) : 31};
  }

  // Holds the values, the peak and the total.
  float* partial_row(const Item& item, int64_t split, int64_t row) const {
    const int64_t tile = (split * kv_heads + item.kv_head) * item.sequence.tiles + item.first_row / tile_rows;
    return partials + ((item.sequence.first_partial + tile) * partial_rows + row) * (value_size + 2);
  }

  // Gives the count of items.
  int64_t cut(std::span<Sequence> sequences) const {
    int64_t all_tiles = 0;
    for (Sequence& sequence : sequences) {
      sequence.tiles = divide_up(sequence.queries * group, tile_rows);
      all_tiles += sequence.tiles * kv_heads;
    }
    const int64_t most_splits = options.batch_invariant ? 1 : wanted_items / std::max<int64_t>(all_tiles, 1);
    int64_t items = 0;
    int64_t partial_count = 0;
    for (Sequence& sequence : sequences) {
      const int64_t worthwhile = (sequence.keys - visible_keys(sequence, 0).first) / shortest_split;
      const bool is_short =
          sequence.tiles != 0 && std::min(sequence.queries * group, tile_rows) <= partial_rows;
      sequence.splits = is_short ? std::max<int64_t>(std::min(most_splits, worthwhile), 1) : 1;
      sequence.first_item = items;
      sequence.first_partial = partial_count;
      items += sequence.tiles * sequence.splits * kv_heads;
      if (sequence.splits > 1) partial_count += sequence.tiles * sequence.splits * kv_heads;
    }
    return items;
  }

  // Late tiles see most keys, so they come first.
  Item item_at(std::span<const Sequence> sequences, int64_t index) const {
    const Sequence& sequence = *(std::ranges::upper_bound(sequences, index, {}, &Sequence::first_item) - 1);
    const int64_t column = (index - sequence.first_item) / sequence.tiles;
    const int64_t first_row =
        (sequence.tiles - 1 - (index - sequence.first_item) % sequence.tiles) * tile_rows;
    return {sequence, column % kv_heads, first_row, std::min(tile_rows, sequence.queries * group - first_row),
            column / kv_heads};
  }

  void finish(const Item& item, int64_t row, const Partial& result) const {
    double total = result.total;
    if (sinks) {
      const double sink = context.load_one(sinks, sinks.at(), head_of(item, row));
      total += std::exp2(sink * std::numbers::log2e - double{result.peak} * scale);
    }
    const float factor = result.total == 0 ? 0 : static_cast<float>(out_scale / total);
    for (int i = 0; i < value_size; ++i) result.values[i] *= factor;
    context.store(out, row_in(out, item, row), 0, value_size, result.values);
  }

  void attend(const Item& item, float* memory) const {
    const Sequence& sequence = item.sequence;
    AttentionTile tile{.rows = static_cast<int>(item.rows),
                       .size = size,
                       .value_size = value_size,
                       .stride = stride,
                       .scale = scale,
                       .key_type = k.type,
                       .k = rows_in(k, item),
                       .v = rows_in(v, item),
                       .values = memory,
                       .scratch = memory + most_rows * stride};
    const int64_t first_key = visible_keys(sequence, 0).first;
    const int64_t each = round_up(divide_up(sequence.keys - first_key, sequence.splits), tile_keys);
    const auto within_split = [&](int64_t key) {
      const int64_t first = std::min(first_key + item.split * each, sequence.keys);
      return static_cast<int32_t>(std::clamp(key, first, first + each));
    };
    const bool negates = options.scale_for(size) < 0;
    for (int64_t row = 0; row < item.rows; ++row) {
      float* query = tile.values + row * stride;
      context.load(q, row_in(q, item, row), 0, q.columns(), query);
      if (q_rotary)
        context.load(q_rotary, row_in(q_rotary, item, row), 0, q_rotary.columns(), query + q.columns());
      if (negates) std::transform(query, query + size, query, std::negate());
      const auto [begin, end] = visible_keys(sequence, (item.first_row + row) / group);
      tile.begins[row] = within_split(begin);
      tile.ends[row] = within_split(end);
    }
    const AttentionKernels& kernels = *context.kernels.attention;
    const bool singly = !options.batch_invariant && item.rows <= kernels.most_single_rows;
    (singly ? kernels.attend_singly : kernels.attend)(tile);
    for (int64_t row = 0; row < item.rows; ++row) {
      float* values = tile.values + row * stride;
      if (sequence.splits == 1) {
        finish(item, row, {tile.peaks[row], tile.totals[row], values});
        continue;
      }
      float* summary = std::copy_n(values, value_size, partial_row(item, item.split, row));
      summary[0] = tile.peaks[row];
      summary[1] = tile.totals[row];
    }
  }

  void merge(const Item& item) const {
    for (int64_t row = 0; row < item.rows; ++row) {
      std::array<float, max_head_size> values{};
      Partial whole{no_peak, 0, values.data()};
      for (int64_t split = 0; split < item.sequence.splits; ++split)
        whole.peak = std::max(whole.peak, partial_row(item, split, row)[value_size]);
      for (int64_t split = 0; split < item.sequence.splits; ++split) {
        const float* part = partial_row(item, split, row);
        const float factor = std::exp2((part[value_size] - whole.peak) * scale);
        whole.total += factor * part[value_size + 1];
        context.kernels.accumulate(part, factor, value_size, whole.values);
      }
      finish(item, row, whole);
    }
  }

  // describe(index) is called for each sequence in turn.
  template <class Describe>
  void run(int64_t count, const Describe& describe) {
    context.kernel_name = "tiles";
    const bool may_split = !options.batch_invariant && (page_table || k.shape[1] >= 2 * shortest_split);
    const int64_t worker_values =
        (most_rows + AttentionTile::scratch_rows(static_cast<int>(most_rows))) * stride;
    const std::span sequences(context.arena.take<Sequence>(count), count);
    partials = context.arena.take<float>(may_split ? wanted_items * partial_rows * (value_size + 2) : 0);
    float* const memory = context.arena.take<float>(context.threads * worker_values);
    if (context.planning()) return;

    for (int64_t index = 0; index < count; ++index) sequences[index] = describe(index);
    const int64_t items = cut(sequences);
    std::atomic<int64_t> next = 0;
    Interruption* interruption = Interruption::current();
    context.team->for_ranges(std::min<int64_t>(context.threads, items), 1,
                             [&](int64_t worker, int64_t /*end*/) {
                               for (int64_t index = next++; index < items; index = next++) {
                                 if (interruption != nullptr && !interruption->goes_on()) return;
                                 attend(item_at(sequences, index), memory + worker * worker_values);
                               }
                             });
    if (std::ranges::all_of(sequences, [](const Sequence& sequence) { return sequence.splits == 1; })) return;
    context.team->for_ranges(items, 1, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const Item item = item_at(sequences, index);
        if (item.split == 1) merge(item);
      }
    });
  }
};

template <class Cached>
void run_cached(Call& call, const Cached& operation) {
  const CacheShape shape = cache_shape(call.k, operation.page_table);
  const int64_t count = operation.slots.shape[0];
  const int64_t tokens = operation.q.shape[0];
  const auto entry = [](const Tensor& array, int64_t index) { return id_at(array, array.at(), index); };
  int64_t end = 0;
  // The first sequence holds the tokens before the caller's first start.
  call.run(count + 1, [&](int64_t index) {
    const int64_t begin = end;
    end = index < count ? std::clamp(entry(operation.query_starts, index), begin, tokens) : tokens;
    const int64_t slot = index == 0 ? -1 : entry(operation.slots, index - 1);
    const int64_t keys = index == 0 ? 0 : entry(operation.key_lengths, index - 1);
    const bool inside = slot >= 0 && slot < shape.slots && keys >= 0 && keys <= shape.capacity;
    return Sequence{0, begin, end - begin, static_cast<int32_t>(inside ? slot : 0), inside ? keys : 0};
  });
}

}  // namespace

void execute(Context& context, const Attention& operation) {
  const Tensor& q = operation.q;
  Call call{context,          q, operation.k,        operation.v, operation.out, {}, operation.options,
            operation.causal, 0, operation.out_scale};
  call.run(q.shape[0], [&](int64_t batch) {
    return Sequence{batch, 0, q.shape[1], static_cast<int32_t>(batch), operation.k.shape[1]};
  });
}

void execute(Context& context, const CachedAttention& operation) {
  Call call{context,
            operation.q.repeat(0, 1),
            operation.k_cache,
            operation.v_cache,
            operation.out.repeat(0, 1),
            operation.sinks,
            operation.options,
            true,
            operation.window,
            1,
            operation.page_table};
  run_cached(call, operation);
}

void execute(Context& context, const LatentAttention& operation) {
  Call call{.context = context,
            .q = operation.q.repeat(0, 1),
            .k = operation.cache,
            .v = operation.latents(),
            .out = operation.out.repeat(0, 1),
            .options = operation.options,
            .page_table = operation.page_table,
            .q_rotary = operation.q_rotary.repeat(0, 1)};
  run_cached(call, operation);
}

}  // namespace gatefuse::cpu
