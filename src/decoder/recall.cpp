// The gated mixers of a pass: the delta rule, and the gate on attention's output.
#include "decoder/program.h"

namespace gatefuse::decoder {
namespace {

// A dense buffer as rows of another length.
Tensor recut(const Tensor& dense, int64_t columns) {
  return Tensor::dense(dense.data, dense.type, {dense.rows() * dense.columns() / columns, columns});
}

}  // namespace

Tensor Program::recall(const DeltaMixer& mixer, const LayerState& states, const Tensor& panel) {
  const Sequences sequences{indices(Index::starts), indices(Index::slots), indices(Index::lengths)};
  const int64_t channels = mixer.channels();
  const int64_t keys = mixer.key_heads * mixer.key_size;
  const int64_t values = mixer.heads * mixer.value_size;
  const Tensor mixed = rows_of(buffers_.mixed, values);
  // The fused form rounds a prompt in another way than single tokens.
  const bool fused = fuses_gates_ && !arithmetic_.batch_invariant;
  // The buffer is as wide as the panel, so the convolved values fit behind the results.
  const Tensor inputs =
      fused ? panel : Tensor::dense(mixed.at(shape_.tokens), mixed.type, {shape_.tokens, channels});
  const auto value_heads = [&](const Tensor& rows, int64_t first) {
    return heads_in(rows, first, mixer.heads, mixer.value_size, mixer.value_size);
  };
  GatedDelta rule{.q = heads_in(inputs, 0, mixer.key_heads, mixer.key_size, mixer.key_size),
                  .k = heads_in(inputs, keys, mixer.key_heads, mixer.key_size, mixer.key_size),
                  .v = value_heads(inputs, 2 * keys),
                  .decay = panel.slice(1, channels + values, mixer.heads),
                  .decay_bias = mixer.decay_bias,
                  .decay_scale = mixer.decay_scale,
                  .strength = panel.slice(1, channels + values + mixer.heads, mixer.heads),
                  .state = states[1],
                  .sequences = sequences,
                  .out = value_heads(mixed, 0),
                  .tiled_heads = true,
                  .eps = model_.eps};
  if (fused) {
    rule.fusion = {mixer.convolution, states[0], mixer.norm, value_heads(panel, channels),
                   buffers_.counters.slice(0, 0, shape_.sequences * mixer.key_heads)};
    operations.emplace_back(rule);
    return mixed;
  }
  operations.emplace_back(
      CausalConv{panel.slice(1, 0, channels), mixer.convolution, states[0], sequences, inputs, true});
  operations.emplace_back(rule);
  const Tensor heads = recut(mixed, mixer.value_size);
  operations.emplace_back(ResidualNorm{.x = heads, .out = heads, .weight = mixer.norm, .eps = model_.eps});
  operations.emplace_back(
      GatedActivation{.gate = panel.slice(1, channels, values), .up = mixed, .out = mixed});
  return mixed;
}

Tensor Program::attend_gated(CachedAttention attention, const Tensor& panel) {
  const int64_t heads = attention.q.shape[1];
  const int64_t size = attention.q.columns();
  // For a gate apart, the rows get unused heads that face K and V, so that one stride reaches every head's.
  const Tensor mixed = rows_of(buffers_.mixed, fuses_gates_ ? heads * size : panel.columns() / 2);
  attention.out = heads_in(mixed, 0, heads, size, size);
  if (fuses_gates_) attention.gate = heads_in(panel, size, heads, size, 2 * size);
  operations.emplace_back(attention);
  if (fuses_gates_) return mixed;
  operations.emplace_back(GatedActivation{.gate = recut(panel, 2 * size).slice(1, size, size),
                                          .up = recut(mixed, size),
                                          .out = recut(mixed, size),
                                          .activation = {ActivationKind::glu}});
  return mixed.slice(1, 0, heads * size);
}

}  // namespace gatefuse::decoder
