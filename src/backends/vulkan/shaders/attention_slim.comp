// Attention of a few queries over a short f16 cache, in f32, where all that counts is latency. A team of lanes
// reads `batch` keys and their values at once, and has a softmax of its own until the end. The split that finishes
// last joins them all, so there is no second launch.
#version 450
#pragma use_vulkan_memory_model
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require
#define SPLIT_ACCESS coherent
#include "attention_items.glsl"

#include "attention_join.glsl"
#include "teams.glsl"

layout(constant_id = 2) const uint tile_rows = 2;
layout(constant_id = 3) const uint lanes = 16;
layout(constant_id = 4) const uint lane_entries = 1;  // of eight values, in a head
layout(constant_id = 5) const uint batch = 8;         // which lie in one page

const uint teams = threads / lanes;
const uint block_keys = teams * batch;
const uint lane_quads = 2 * lane_entries;
const uint head_quads = lanes * lane_quads;

shared vec4 team_sums[tile_rows * teams * head_quads];
shared vec2 team_summaries[tile_rows * teams];
shared uint arrived;

vec4 queries[tile_rows][lane_quads];
vec4 sums[tile_rows][lane_quads];
vec2 summaries[tile_rows];
uvec4 keys[batch][lane_entries];
uvec4 values[batch][lane_entries];

uint own_entry(uint i) { return i * lanes + lane_index() % lanes; }
uint own_quad(uint i) { return 2 * own_entry(i / 2) + i % 2; }
vec4 quad_of(uvec4 entry, uint i) { return unpack_halves(i % 2 == 0 ? entry.xy : entry.zw); }

// Columns past the end repeat the last ones: they meet queries of 0, or are not stored.
void load_batch(Item item, uint first_key) {
  const uint first = nearest_seen(item, first_key);
  const uint page = page_of(item, first);
  const Wide key = key_row(arguments.k, item, page, first);
  const Wide value = key_row(arguments.v, item, page, first);
  [[unroll]] for (uint i = 0; i < batch; ++i) {
    const uint later = nearest_seen(item, first_key + i) - first;
    [[unroll]] for (uint j = 0; j < lane_entries; ++j) {
      keys[i][j] = InputQuads(advance(key, arguments.k.stride1, later)).at[min(own_entry(j), arguments.k.columns / 8 - 1)];
      values[i][j] = InputQuads(advance(value, arguments.v.stride1, later)).at[min(own_entry(j), arguments.v.columns / 8 - 1)];
    }
  }
}

// `left` keys lie between the batch's start and the end.
void add_batch(int left) {
  float scores[batch][tile_rows];
  [[unroll]] for (uint i = 0; i < batch; ++i) {
    [[unroll]] for (uint row = 0; row < tile_rows; ++row) {
      float score = 0;
      [[unroll]] for (uint j = 0; j < lane_quads; ++j) {
        const vec4 key = quad_of(keys[i][j / 2], j);
        [[unroll]] for (uint column = 0; column < 4; ++column) score = fma(queries[row][j][column], key[column], score);
      }
      score = team_sum(score, 1, lanes);
      scores[i][row] = uint(left - 1 - int(i)) < arguments.window ? score : hidden_score;
    }
  }
  [[unroll]] for (uint row = 0; row < tile_rows; ++row) {
    float peak = summaries[row].x;
    [[unroll]] for (uint i = 0; i < batch; ++i) peak = max(peak, scores[i][row]);
    const float rescale = exp2((summaries[row].x - peak) * arguments.scale);
    summaries[row] = vec2(peak, summaries[row].y * rescale);
    [[unroll]] for (uint j = 0; j < lane_quads; ++j) sums[row][j] *= rescale;
  }
  [[unroll]] for (uint i = 0; i < batch; ++i) {
    [[unroll]] for (uint row = 0; row < tile_rows; ++row) {
      const float weight = exp2((scores[i][row] - summaries[row].x) * arguments.scale);
      summaries[row].y += weight;
      [[unroll]] for (uint j = 0; j < lane_quads; ++j) sums[row][j] = fma(vec4(weight), quad_of(values[i][j / 2], j), sums[row][j]);
    }
  }
}

// The item is one token, and tile_rows of its heads. Each subgroup finds the token's sequence for itself: it is the
// one before the first that starts later.
Item find_slim_item(uint number) {
  const uint token_tiles = arguments.kv_heads * (known_group / tile_rows);
  const uint token = number / token_tiles;
  const uint first_head = number % token_tiles * tile_rows;
  Item item = Item(0, 0, first_head / known_group, 0, 0, 0, 0, tile_rows);
  uint end = arguments.tokens;
  [[dont_unroll]] for (uint first = 0; first < arguments.sequences; first += gl_SubgroupSize) {
    const uint own = min(first + gl_SubgroupInvocationID, arguments.sequences - 1);
    const uint start = clamp(int(InputWords(arguments.starts).at[own]), 0, int(arguments.tokens));
    const uint slot = InputWords(arguments.slots).at[own];
    const uint length = InputWords(arguments.lengths).at[own];
    const uint earlier = subgroupMin(start > token ? gl_SubgroupInvocationID : gl_SubgroupSize);
    item.first_token = max(item.first_token, subgroupMax(gl_SubgroupInvocationID < earlier ? start : 0));
    if (earlier != 0) {
      item.slot = subgroupShuffle(slot, earlier - 1);
      item.keys = subgroupShuffle(length, earlier - 1);
    }
    if (earlier == gl_SubgroupSize) continue;
    end = subgroupShuffle(start, earlier);
    break;
  }
  if (item.slot >= arguments.paging.slot_count || item.keys > arguments.paging.capacity) item.keys = 0;
  item.queries = end - item.first_token;
  item.first_row = (token - item.first_token) * known_group + first_head % known_group;
  return item;
}

void join_teams(Item item, bool is_whole, uint row, uint quad) {
  vec2 joined = vec2(no_peak, 0);
  [[unroll]] for (uint team = 0; team < teams + hidden_zero; ++team) joined.x = max(joined.x, team_summaries[row * teams + team].x);
  vec4 sum = vec4(0);
  [[dont_unroll]] for (uint first = 0; first < teams; first += 4) {
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      const vec2 summary = team_summaries[row * teams + first + i];
      const float weight = exp2((summary.x - joined.x) * arguments.scale);
      joined.y += weight * summary.y;
      sum += weight * team_sums[(row * teams + first + i) * head_quads + quad];
    }
  }
  if (is_whole) {
    store_result(item, row, quad, sum, joined);
  } else {
    store_partial(row, quad, sum, joined);
  }
}

// It leaves the count at 0 for the next launch.
bool arrives_last(uint number, uint splits) {
  controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, gl_StorageSemanticsBuffer, gl_SemanticsAcquireRelease);
  if (thread_index() == 0) {
    Words arrivals = Words(arguments.arrivals);
    arrived = atomicAdd(arrivals.at[number], 1, gl_ScopeDevice, gl_StorageSemanticsBuffer, gl_SemanticsAcquireRelease) + 1;
    if (arrived == splits) atomicExchange(arrivals.at[number], 0, gl_ScopeDevice, 0, gl_SemanticsRelaxed);
  }
  controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, gl_StorageSemanticsBuffer | gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
  return arrived == splits;
}

void main() {
  const uint number = group_index() >> findLSB(arguments.splits);  // they are a power of two
  const uint split = group_index() & (arguments.splits - 1);
  const Item item = find_slim_item(arguments.first_item + number);
  const int end = end_of(item, 0);
  const uint first_block = uint(max(end - int(arguments.window), 0)) / block_keys;
  const uint splits = clamp(divide_up(end, block_keys) - first_block, 1u, arguments.splits);
  if (split >= splits) return;

  const uint team = lane_index() / lanes;
  [[unroll]] for (uint row = 0; row < tile_rows; ++row) {
    const Wide query = advance(head_row(arguments.q, item, 0), arguments.q.stride2, row);
    [[unroll]] for (uint j = 0; j < lane_quads; ++j) {
      queries[row][j] = arguments.query_sign * load_quad(arguments.q, query, own_quad(j));
      sums[row][j] = vec4(0);
    }
    summaries[row] = vec2(no_peak, 0);
  }
  [[dont_unroll]] for (uint key = (first_block + split) * block_keys + team * batch; subgroupAny(int(key) < end); key += arguments.splits * block_keys) {
    load_batch(item, key);
    add_batch(end - int(key));
  }
  [[unroll]] for (uint row = 0; row < tile_rows; ++row) {
    if (lane_index() % lanes == 0) team_summaries[row * teams + team] = summaries[row];
    [[unroll]] for (uint j = 0; j < lane_quads; ++j) team_sums[(row * teams + team) * head_quads + own_quad(j)] = sums[row][j];
  }
  barrier();
  [[dont_unroll]] for (uint index = thread_index(); index < tile_rows * head_quads; index += threads) {
    if (index % head_quads < quads_of(arguments.result)) join_teams(item, splits == 1, index / head_quads, index % head_quads);
  }
  if (splits == 1 || !arrives_last(number, splits)) return;
  [[dont_unroll]] for (uint index = thread_index(); index < tile_rows * head_quads; index += threads) {
    if (index % head_quads < quads_of(arguments.result)) join_splits(item, number, splits, index / head_quads, index % head_quads);
  }
}
