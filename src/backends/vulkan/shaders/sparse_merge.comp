// Joins the splits of sparse_attention. A workgroup takes one head of one token.
#version 450
#include "sparse_result.glsl"

void main() {
  const uint heads = arguments.kv_heads * arguments.group;
  const uint token = group_index() / heads;
  const uint head = group_index() % heads;
  const uint quads = arguments.q.columns / 4;
  if (thread_index() >= quads) return;
  float peak = no_peak;
  for (uint split = 0; split < arguments.splits; ++split) peak = max(peak, uintBitsToFloat(partial_row(token, head, split).at[quads].x));
  vec4 sum = vec4(0);
  float total = 0;
  for (uint split = 0; split < arguments.splits; ++split) {
    Quads row = partial_row(token, head, split);
    const vec2 summary = uintBitsToFloat(row.at[quads].xy);
    const float factor = summary.y == 0 ? 0 : exp2((summary.x - peak) * arguments.scale);
    total += factor * summary.y;
    sum += factor * uintBitsToFloat(row.at[thread_index()]);
  }
  store_result(token, head, thread_index(), sum, total);
}
