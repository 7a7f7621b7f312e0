// What every shader starts with: its place in the grid, and memory by address. A shader defines ARGUMENTS as
// the name of its struct first. Constants 2 to 7 are its own.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#ifdef SUBGROUPS
#extension GL_KHR_shader_subgroup_arithmetic : require
#endif

#include "arguments.h"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint threads = 64;

// A software device cannot see that this is 0, which saves it much compiling: it does not unroll a loop whose
// length includes it, and older lavapipe does not specialize a shader to the arguments of every dispatch.
layout(constant_id = 17) const bool in_software = false;
#define hidden_zero (in_software ? gl_WorkGroupID.y : 0)

// Whether the driver has promised to keep f16 subnormals. Any other may flush them in every f16 instruction,
// and nearly all scales of a Q6_K tensor are subnormal.
layout(constant_id = 18) const bool keeps_subnormals = false;

// The usual call of a model: activations are f32 in aligned quads, ids are i32, the activation is SwiGLU, and
// there is no bias. A short dispatch spends much of its time fetching code, and this leaves a fraction of it.
layout(constant_id = 16) const bool plain_call = false;

layout(binding = 0, std140) uniform Uniforms { ARGUMENTS all_arguments[1]; };
#define arguments all_arguments[hidden_zero]
// Grids have one axis, and a long one is cut into several dispatches.
layout(push_constant) uniform Piece { uint first_group; };

uint group_index() { return first_group + gl_WorkGroupID.x; }
uint thread_index() { return gl_LocalInvocationID.x; }
uint divide_up(uint count, uint size) { return (count + size - 1) / size; }

layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer Pairs { uvec2 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Quads { uvec4 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) readonly buffer InputWords { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer InputQuads { uvec4 at[]; };

Wide advance(Wide address, uint bytes) {
  uint carry;
  const uint low = uaddCarry(address.x, bytes, carry);
  return Wide(low, address.y + carry);
}

// Wraps around, and so serves negative strides too.
Wide advance(Wide address, Wide stride, uint count) {
  uint high, low;
  umulExtended(stride.x, count, high, low);
  return advance(Wide(address.x, address.y + high + stride.y * count), low);
}

bool given(Wide address) { return (address.x | address.y) != 0; }
bool given(View view) { return given(view.data); }

// Of an optional array. lavapipe runs a load that all threads share even under a false test, so there the word at
// `spare`, which must exist, is read in its place.
uint word_or(uint absent, Wide words, uint index, Wide spare) {
  if (!in_software) return given(words) ? InputWords(words).at[index] : absent;
  const uint word = InputWords(given(words) ? advance(words, 4 * index) : Wide(spare.x & ~3u, spare.y)).at[0];
  return given(words) ? word : absent;
}

Wide row_of(View view, uint first) { return advance(view.data, view.stride0, first); }
Wide row_of(View view, uint first, uint second) { return advance(row_of(view, first), view.stride1, second); }
Wide row_of(View view, uint first, uint second, uint third) {
  return advance(row_of(view, first, second), view.stride2, third);
}
