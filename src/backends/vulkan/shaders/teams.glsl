// Teams of neighbouring lanes in full subgroups. The including file requires GL_KHR_shader_subgroup_shuffle.

// Unlike thread_index(), it is sure to run through each subgroup in order.
uint lane_index() { return gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID; }

// Over the lanes whose numbers differ only in the bits from `first` to below `end`, which are powers of two.
// NVIDIA's compiler would not unroll a loop that doubles its counter, and so none around it either.
float team_sum(float value, uint first, uint end) {
  if (first <= 1 && 1 < end) value += subgroupShuffleXor(value, 1);
  if (first <= 2 && 2 < end) value += subgroupShuffleXor(value, 2);
  if (first <= 4 && 4 < end) value += subgroupShuffleXor(value, 4);
  if (first <= 8 && 8 < end) value += subgroupShuffleXor(value, 8);
  if (first <= 16 && 16 < end) value += subgroupShuffleXor(value, 16);
  return value;
}
