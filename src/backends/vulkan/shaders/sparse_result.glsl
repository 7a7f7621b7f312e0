// The end of sparse_attention, with or without splits.
#define ARGUMENTS SparseArguments
#include "sparse.glsl"

#include "activation.glsl"

// Finite, since a device need not keep infinities. A hidden score is far below the peak of no keys.
const float no_peak = -1e38;
const float hidden_score = -3e38;

// A split's weighted sums of values, and then a quad with its peak score and the sum of its weights.
Quads partial_row(uint token, uint head, uint split) {
  const uint row = (token * arguments.kv_heads * arguments.group + head) * arguments.splits + split;
  return Quads(advance(arguments.partials, row * (arguments.q.columns + 4) * 4));
}

void store_result(uint token, uint head, uint quad, vec4 sum, float total) {
  vec4 values = total == 0 ? vec4(0) : sum / total;
  if (given(arguments.gate)) values *= logistic(load_quad(arguments.gate, row_of(arguments.gate, token, head), quad));
  store_quad(arguments.result, row_of(arguments.result, token, head), quad, values);
}
