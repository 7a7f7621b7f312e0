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
  const Tensor convolved = rows_of(buffers_.convolved, channels);
  const Tensor mixed = rows_of(buffers_.mixed, values);
  operations.emplace_back(
      CausalConv{panel.slice(1, 0, channels), mixer.convolution, states[0], sequences, convolved, true});
  operations.emplace_back(
      GatedDelta{.q = heads_in(convolved, 0, mixer.key_heads, mixer.key_size, mixer.key_size),
                 .k = heads_in(convolved, keys, mixer.key_heads, mixer.key_size, mixer.key_size),
                 .v = heads_in(convolved, 2 * keys, mixer.heads, mixer.value_size, mixer.value_size),
                 .decay = panel.slice(1, channels + values, mixer.heads),
                 .decay_bias = mixer.decay_bias,
                 .decay_scale = mixer.decay_scale,
                 .strength = panel.slice(1, channels + values + mixer.heads, mixer.heads),
                 .state = states[1],
                 .sequences = sequences,
                 .out = heads_in(mixed, 0, mixer.heads, mixer.value_size, mixer.value_size),
                 .tiled_heads = true,
                 .eps = model_.eps});
  const Tensor heads = recut(mixed, mixer.value_size);
  operations.emplace_back(ResidualNorm{.x = heads, .out = heads, .weight = mixer.norm, .eps = model_.eps});
  operations.emplace_back(
      GatedActivation{.gate = panel.slice(1, channels, values), .up = mixed, .out = mixed});
  return mixed;
}

void Program::gate_heads(const AttentionMixer& mixer, const Tensor& panel, const Tensor& mixed) {
  const int64_t size = mixer.size;
  operations.emplace_back(GatedActivation{.gate = recut(panel, 2 * size).slice(1, size, size),
                                          .up = recut(mixed, size),
                                          .out = recut(mixed, size),
                                          .activation = {ActivationKind::glu}});
}

}  // namespace gatefuse::decoder
