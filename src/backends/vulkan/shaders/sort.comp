// Sorts the slots by expert and cuts them into tiles. Each expert has a workgroup, and so have the empty
// slots. It needs to know only how many slots come before its own, since the list of tiles may have gaps.
// The order within an expert varies from run to run, and no result depends on it.
#version 450
#define ARGUMENTS SortArguments
#include "common.glsl"
#include "values.glsl"

#include "activation.glsl"
#include "slots.glsl"

shared uint slots_before;
shared uint own_slots;
shared uint placed;

const uint batch = 4;  // loads in flight

uvec4 experts_at(uvec4 slots, uint total) {
  uvec4 experts;
  [[unroll]] for (uint i = 0; i < batch; ++i) {
    const uint slot = min(slots[i], total - 1);
    experts[i] = expert_of(arguments.slots, slot / arguments.slots.top_k, slot % arguments.slots.top_k);
  }
  return mix(uvec4(~0u), experts, lessThan(slots, uvec4(total)));
}

// Leaves room for one partial tile for each earlier expert that can have any slots.
uint first_tile(uint expert, uint start) { return start / arguments.tile_tokens + min(expert, start); }

void main() {
  const uint expert = group_index();
  const uint total = arguments.slots.tokens * arguments.slots.top_k;
  // Older versions of SPIRV-Tools fold a product of constant vectors into invalid code.
  const uvec4 first_slots = thread_index() + uvec4(0, threads, 2 * threads, 3 * threads);
  if (thread_index() == 0) slots_before = own_slots = placed = 0;
  barrier();

  uvec4 before = uvec4(0);
  uvec4 own = uvec4(0);
  for (uvec4 slots = first_slots; slots.x < total; slots += threads * batch) {
    const uvec4 experts = experts_at(slots, total);
    before += uvec4(lessThan(experts, uvec4(expert)));
    own += uvec4(equal(experts, uvec4(expert)));
  }
  if (before != uvec4(0)) atomicAdd(slots_before, before.x + before.y + before.z + before.w);
  if (own != uvec4(0)) atomicAdd(own_slots, own.x + own.y + own.z + own.w);
  barrier();

  const uint start = slots_before;
  const uint count = own_slots;
  for (uvec4 slots = first_slots; own != uvec4(0) && slots.x < total; slots += threads * batch) {
    const uvec4 experts = experts_at(slots, total);
    [[unroll]] for (uint i = 0; i < batch; ++i) {
      if (experts[i] == expert) Words(arguments.order).at[start + atomicAdd(placed, 1)] = slots[i];
    }
  }

  const uint first = first_tile(expert, start);
  const uint end = expert == arguments.slots.experts ? arguments.tile_count : first_tile(expert + 1, start + count);
  for (uint tile = first + thread_index(); tile < end; tile += threads) {
    const uint done = min((tile - first) * arguments.tile_tokens, count);
    Quads(arguments.tiles).at[tile] = uvec4(expert, start + done, min(count - done, arguments.tile_tokens), 0);
  }
}
