// The operators that carry a state from token to token. A task is one sequence's part of the state.
#include <cstring>

#include "backends/cpu/operators.h"
#include "backends/cpu/row_kernels.h"

namespace gatefuse::cpu {
namespace {

// Calls body(stretch, part) for every sequence that has tokens.
template <class Body>
void for_parts(const Context& context, const StretchList& stretches, int64_t parts, const Body& body) {
  context.team->for_ranges(stretches.size() * parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const Stretch stretch = stretches[static_cast<int>(task / parts)];
      if (stretch.first != stretch.end) body(stretch, task % parts);
    }
  });
}

void convolve(const Context& context, const CausalConv& call, const Stretch& stretch, int64_t first,
              int count) {
  using Piece = float[piece_values];
  const int width = call.width();
  alignas(vector_alignment) Piece taps[widest_convolution];
  alignas(vector_alignment) Piece inputs[widest_convolution];  // a ring
  alignas(vector_alignment) Piece sums = {};
  alignas(vector_alignment) Piece ones;
  std::ranges::fill(ones, 1);
  for (int channel = 0; channel < count; ++channel) {
    float buffer[widest_convolution];
    const float* row = context.view(call.weight, call.weight.at(first + channel), 0, width, buffer);
    for (int tap = 0; tap < width; ++tap) taps[tap][channel] = row[tap];
  }
  const auto fetch = [&](int token, float* values) {
    if (token >= stretch.first) return context.load(call.x, call.x.at(token), first, count, values);
    if (stretch.fresh) return std::fill(values, values + count, 0.0F);
    context.load(call.state, call.state.at(stretch.slot, call.kept() + token - stretch.first), first, count,
                 values);
  };
  const int64_t piece_bytes = row_bytes(call.x.type, count);
  const int step = call.dilation;
  // Tokens that lie a dilation apart form a sequence of their own.
  for (int start = stretch.first; start < std::min(stretch.first + step, stretch.end); ++start) {
    for (int tap = 0; tap + 1 < width; ++tap) fetch(start - call.kept() + tap * step, inputs[tap]);
    for (int token = start, oldest = 0; token < stretch.end; token += step, oldest = (oldest + 1) % width) {
      // The pieces of successive tokens lie too far apart for the processor to foresee.
      const std::byte* later =
          call.x.at(std::min(token + 4 * step, stretch.end - 1)) + row_bytes(call.x.type, first);
      for (int64_t offset = 0; offset < piece_bytes; offset += 64) __builtin_prefetch(later + offset);
      fetch(token, inputs[(oldest + width - 1) % width]);
      std::fill_n(sums, count, 0);
      for (int tap = 0; tap < width; ++tap)
        context.kernels.rows->add_products(taps[tap], inputs[(oldest + tap) % width], count, sums);
      if (call.silu) context.kernels.activate({}, ones, round_up(count, context.kernels.panel_rows), sums);
      context.store(call.out, call.out.at(token), first, count, sums);
    }
  }
  // Oldest first, so that no row is written before it is read.
  const StretchList stretches = call.stretches();
  for (int token = stretches.first_stored(stretch); token < stretch.end; ++token) {
    const int slot = stretches.slot_after(stretch, token);
    for (int row = 0; row < call.kept(); ++row)
      fetch(token + 1 - call.kept() + row, reinterpret_cast<float*>(call.state.at(slot, row)) + first);
  }
}

void advance(const Context& context, const GatedDelta& call, const Stretch& stretch, int64_t head) {
  const Tensor state = call.state.select(0, stretch.slot).select(0, head);
  const auto key_size = static_cast<int>(call.q.columns());
  const auto value_size = static_cast<int>(call.v.columns());
  for (int row = 0; stretch.fresh && row < key_size; ++row) std::memset(state.at(row), 0, state.row_bytes());
  const double bias = context.load_one(call.decay_bias, call.decay_bias.at(), head);
  const double scale = context.load_one(call.decay_scale, call.decay_scale.at(), head);
  const int64_t key_head = call.key_head(head);
  static_assert(largest_delta_head <= DeltaSteps::largest_size);
  constexpr int batch = 16;
  alignas(vector_alignment) float q[batch * largest_delta_head];
  alignas(vector_alignment) float k[batch * largest_delta_head];
  alignas(vector_alignment) float values[batch * largest_delta_head];
  float kept[batch];
  float strength[batch];
  for (int64_t first = stretch.first; first < stretch.end; first += batch) {
    const auto count = static_cast<int>(std::min<int64_t>(batch, stretch.end - first));
    for (int64_t i = 0; i < count; ++i) {
      const int64_t token = first + i;
      context.load(call.q, call.q.at(token, key_head), 0, key_size, q + i * key_size);
      context.load(call.k, call.k.at(token, key_head), 0, key_size, k + i * key_size);
      context.load(call.v, call.v.at(token, head), 0, value_size, values + i * value_size);
      const double rate = context.load_one(call.decay, call.decay.at(token), head) + bias;
      const double softplus = std::max(rate, 0.0) + std::log1p(std::exp(-std::abs(rate)));
      kept[i] = static_cast<float>(std::exp(scale * softplus));
      strength[i] =
          static_cast<float>(logistic(context.load_one(call.strength, call.strength.at(token), head)));
    }
    context.kernels.rows->advance_state(
        {state.at(), state.strides[0], q, k, values, kept, strength, count, key_size, value_size, call.eps});
    for (int64_t i = 0; i < count; ++i)
      context.store(call.out, call.out.at(first + i, head), 0, value_size, values + i * value_size);
  }
}

// Each token advances a copy, while that is still in the cache.
void advance_in_copies(const Context& context, const GatedDelta& call, const Stretch& stretch, int64_t head) {
  const StretchList stretches = call.stretches();
  for (int token = stretch.first, before = stretch.slot; token < stretch.end; ++token) {
    const int slot = stretches.slot_after(stretch, token);
    for (int64_t row = 0; slot != before && row < call.q.columns(); ++row)
      std::memcpy(call.state.at(slot, head, row), call.state.at(before, head, row), call.state.row_bytes());
    advance(context, call, {token, token + 1, slot, stretch.fresh && token == stretch.first}, head);
    before = slot;
  }
}

void clear(const Tensor& rows, const Stretch& stretch) {
  for (int token = stretch.first; token < stretch.end; ++token)
    std::memset(rows.at(token), 0, rows.row_bytes());
}

}  // namespace

void execute(Context& context, const CausalConv& operation) {
  if (context.planning()) return;
  const int64_t channels = operation.x.columns();
  for_parts(context, operation.stretches(), divide_up(channels, piece_values),
            [&](const Stretch& stretch, int64_t piece) {
              const int64_t first = piece * piece_values;
              const auto count = static_cast<int>(std::min<int64_t>(piece_values, channels - first));
              if (stretch.slot < 0) return clear(operation.out.slice(1, first, count), stretch);
              convolve(context, operation, stretch, first, count);
            });
}

void execute(Context& context, const GatedDelta& operation) {
  if (context.planning()) return;
  for_parts(context, operation.stretches(), operation.v.shape[1], [&](const Stretch& stretch, int64_t head) {
    if (stretch.slot < 0) return clear(operation.out.select(1, head), stretch);
    (operation.sequences.token_slots ? advance_in_copies : advance)(context, operation, stretch, head);
  });
}

}  // namespace gatefuse::cpu
