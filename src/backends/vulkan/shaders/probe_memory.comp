// Fills memory, reads it, or copies its first half to the second.
#version 450
#include "probe.glsl"

layout(constant_id = 2) const uint action = probe_fill;

void main() {
  const uint first = group_index() * threads * probe_loads + thread_index();
  uvec4 loaded[probe_loads];
  [[unroll]] for (uint i = 0; i < probe_loads; ++i) {
    loaded[i] = action == probe_fill ? noise(first + i * threads) : InputQuads(arguments.data).at[first + i * threads];
  }
  uvec4 all = uvec4(0);
  [[unroll]] for (uint i = 0; i < probe_loads; ++i) {
    if (action != probe_read) Quads(arguments.data).at[arguments.count + first + i * threads] = loaded[i];
    all ^= loaded[i];
  }
  if (action == probe_read) keep(all);
}
