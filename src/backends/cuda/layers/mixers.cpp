#include "backends/cuda/layers/mixers.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <numbers>

#include "backends/cuda/layers/products.h"

namespace gatefuse::cuda::layers {

namespace {

constexpr int64_t float_bytes = sizeof(float);

bool fills(const Posted& posted, const Tensor& heads) {
  return posted.place_of(heads, heads.columns()) == posted.place &&
         heads.rows() * heads.columns() == posted.row.columns();
}

// Whether the rotation is the one that comes before this attention in a model, and fills its cache.
bool belong_together(const QkNormRope& rotation, const CachedAttention& call) {
  const bool same_pages =
      call.page_table ? same_view(rotation.page_table, call.page_table) : !rotation.page_table;
  return rotation.is_fused() && same_view(rotation.q, call.q) && same_view(rotation.k_cache, call.k_cache) &&
         same_view(rotation.v_cache, call.v_cache) && same_pages && rotation.positions &&
         rotation.positions.type == Type::i32 && rotation.slots.type == Type::i32 && call.settled &&
         call.slots.shape[0] == 1 && !call.options.batch_invariant;
}

bool suits_cache(const CachedAttention& call) {
  const Tensor& keys = call.k_cache;
  const Tensor& values = call.v_cache;
  const int64_t size = keys.columns();
  const uintptr_t address_bits = reinterpret_cast<uintptr_t>(keys.data) |
                                 reinterpret_cast<uintptr_t>(values.data) | keys.strides[0] |
                                 keys.strides[1] | keys.strides[2];
  const auto is_short = [](int64_t stride) { return stride >= 0 && stride < INT32_MAX / 1024; };
  return !keys.empty() && (keys.type == Type::f16 || keys.type == Type::q8_0) && values.type == keys.type &&
         keys.shape == values.shape && keys.strides == values.strides &&
         address_bits % (keys.type == Type::f16 ? 16 : 4) == 0 && is_short(keys.strides[1]) &&
         is_short(keys.strides[2]) && std::has_single_bit(static_cast<uint64_t>(size)) &&
         size >= Attention::warp_columns && size <= Attention::largest_head;
}

bool suits_rotation(const QkNormRope& rotation) {
  const auto has_quads = [](const Tensor& table) {
    return !table || (table.rank == 2 && table.strides[0] >= 0 && view_of(table).vectors);
  };
  return !rotation.q_bias && !rotation.k_bias && !rotation.changes_v() && rotation.q_scale == 1 &&
         has_quads(rotation.cos) && has_quads(rotation.sin) && rotation.cos.strides == rotation.sin.strides &&
         is_plain(rotation.q_weight) && is_plain(rotation.k_weight);
}

}  // namespace

int Posted::place_of(const Tensor& view, int64_t step) const {
  if (view.type != Type::f32 || view.shape[0] != 1 || view.empty()) return absent;
  const int64_t offset = view.at() - row.at();
  const int64_t end = offset + ((view.rows() - 1) * step + view.columns()) * float_bytes;
  const bool has_step = view.rows() == 1 || (view.rank == 3 && view.strides[1] == step * float_bytes);
  return has_step && offset >= 0 && end <= row.row_bytes() ? place + static_cast<int>(offset / float_bytes)
                                                           : absent;
}

std::optional<Attention> attention_of(const QkNormRope& rotation, const CachedAttention& call,
                                      const Posted& panel, const Posted& mixed, int blocks) {
  if (!belong_together(rotation, call) || !suits_cache(call) || !suits_rotation(rotation) ||
      !is_plain(call.sinks) || !fills(mixed, call.out))
    return {};
  const Tensor& cache = call.k_cache;
  const auto size = static_cast<int>(cache.columns());
  const auto kv_heads = static_cast<int>(cache.shape[2]);
  const auto group = static_cast<int>(call.q.shape[1] / kv_heads);
  const int group_tiles = divide_up(group, Attention::tile_rows);
  // A warp joins 32 splits at a time.
  const int room = blocks / (kv_heads * group_tiles);
  const auto step = static_cast<int>(call.q.strides[1] / float_bytes);
  const CacheShape shape = cache_shape(cache, call.page_table);
  const double scale = call.options.scale_for(size) * std::numbers::log2e;
  const Attention attention{
      .caches = {static_cast<char*>(cache.data), static_cast<char*>(call.v_cache.data)},
      .page_stride = cache.strides[0],
      .token_stride = static_cast<int>(cache.strides[1]),
      .head_stride = static_cast<int>(cache.strides[2]),
      .head_bytes = static_cast<int>(cache.row_bytes()),
      .table = PageTable::of(cache, call.page_table),
      .capacity = static_cast<int>(shape.capacity),
      .slot_count = static_cast<int>(shape.slots),
      .window = static_cast<int>(call.window > 0 ? std::min(call.window, shape.capacity) : shape.capacity),
      .norm_weights = {rotation.norm ? floats_of(rotation.q_weight) : nullptr,
                       rotation.norm ? floats_of(rotation.k_weight) : nullptr},
      .angles = {floats_of(rotation.cos), floats_of(rotation.sin)},
      .sinks = floats_of(call.sinks),
      .angle_rows = static_cast<int>(rotation.cos.shape[0]),
      .angle_stride = static_cast<int>(rotation.cos.strides[0] / float_bytes),
      .pairs = rotation.pairs(),
      .kv_heads = kv_heads,
      .group = group,
      .group_tiles = SmallDivisor::of(group_tiles),
      .tiles = SmallDivisor::of(kv_heads * group_tiles),
      .size_bits = std::countr_zero(static_cast<unsigned>(size)),
      .most_splits = room > 32 ? room / 32 * 32 : room,
      .q = panel.place_of(call.q, step),
      .k = panel.place_of(rotation.k, size),
      .v = panel.place_of(rotation.v, size),
      .gate = call.gate ? panel.place_of(call.gate, step) : absent,
      .out = mixed.place,
      .query_step = step,
      .eps = rotation.eps,
      .scale = static_cast<float>(std::min<double>(scale, FLT_MAX)),
      .packed = cache.type == Type::q8_0,
      .norm = rotation.norm,
      .interleaved = rotation.interleaved};
  // Each must start a quad, which an absent one does not.
  const bool has_places =
      (attention.q | attention.k | attention.v | step | (call.gate ? attention.gate : 0)) % 4 == 0;
  if (!has_places || room == 0 || scale < 1e-20) return {};
  return attention;
}

std::optional<Delta> delta_of(const GatedDelta& call, const Posted& panel, const Posted& mixed, int blocks) {
  const GatedDelta::Fusion& fusion = call.fusion;
  if (!call.is_fused() || !fusion.counters || call.batch_invariant || call.sequences.token_slots ||
      call.sequences.slots.shape[0] != 1 || call.state.empty() || !fills(mixed, call.out))
    return {};
  for (const Tensor& tensor :
       {call.state, fusion.past, fusion.convolution, fusion.norm_weight, call.decay_bias, call.decay_scale}) {
    if (!is_plain(tensor)) return {};
  }
  const Delta delta{.state = static_cast<float*>(call.state.data),
                    .past = static_cast<float*>(fusion.past.data),
                    .state_stride = call.state.select(0, 0).bytes() / float_bytes,
                    .past_stride = fusion.past.select(0, 0).bytes() / float_bytes,
                    .taps = floats_of(fusion.convolution),
                    .norm_weight = floats_of(fusion.norm_weight),
                    .decay_bias = floats_of(call.decay_bias),
                    .decay_scale = floats_of(call.decay_scale),
                    .arrivals = static_cast<uint32_t*>(fusion.counters.data),
                    .heads = static_cast<int>(call.v.shape[1]),
                    .key_heads = static_cast<int>(call.q.shape[1]),
                    .key_size = static_cast<int>(call.q.columns()),
                    .value_size = static_cast<int>(call.v.columns()),
                    .channels = panel.place_of(call.q, call.q.columns()),
                    .gate = panel.place_of(fusion.gate, call.v.columns()),
                    .decay = panel.place_of(call.decay, 0),
                    .strength = panel.place_of(call.strength, 0),
                    .out = mixed.place,
                    .eps = call.eps,
                    .tiled_heads = call.tiled_heads,
                    .logistic_gate = fusion.logistic_gate};
  const int keys = delta.key_heads * delta.key_size;
  const bool has_places = delta.channels != absent &&
                          panel.place_of(call.k, delta.key_size) == delta.channels + keys &&
                          panel.place_of(call.v, delta.value_size) == delta.channels + 2 * keys &&
                          delta.gate % 4 == 0 && delta.decay != absent && delta.strength != absent;
  if (!has_places || delta.heads > blocks ||
      std::max(delta.key_size, delta.value_size) > Delta::largest_head ||
      fusion.convolution.columns() != Delta::width)
    return {};
  return delta;
}

}  // namespace gatefuse::cuda::layers
