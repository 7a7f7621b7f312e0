// The arguments of every shader, in the common subset of C++ and GLSL. Shaders read them from a uniform
// buffer, whose layout is C++'s as long as there are no arrays and no bools.
#ifndef GATEFUSE_VULKAN_ARGUMENTS_H
#define GATEFUSE_VULKAN_ARGUMENTS_H

#ifdef __cplusplus
#include <cstdint>
#define STRUCT struct alignas(16)
namespace gatefuse::vulkan {
using uint = uint32_t;
using Wide = uint64_t;
#else
#define STRUCT struct
#define Wide uvec2  // an address or a stride; 64-bit integers are an optional feature
#endif

const uint run_values = 32;  // what a thread decodes at a time

// How a tile kernel wants its activations.
const uint form_floats = 0;
const uint form_halves = 1;  // scaled by a power of two a row; each four in the order 0, 2, 1, 3
const uint form_bytes = 2;   // for each run: 32 codes, their scale, the sums of both halves, and padding
// As form_halves, for matrices whose rows four lanes share, each with two of every eight runs. Each 16 values
// are a quad of each lane: first the four lanes' values 0 and 2, and then their 1 and 3.
const uint form_dealt_halves = 3;    // a lane's runs are neighbours
const uint form_crossed_halves = 4;  // they are two apart

// An argument that was left out has address 0.
STRUCT View {
  Wide data;
  Wide stride0;
  Wide stride1;
  Wide stride2;
  uint type;
  uint columns;
};

// Without ids, each token has one slot, on expert 0.
STRUCT Slots {
  View ids;
  uint tokens;
  uint top_k;
  uint first_expert;
  uint experts;
};

STRUCT Gating {
  uint kind;
  float gate_cap;
  float up_cap;
  float limit;
  float alpha;
};

// residual + scale * (the weighted sum of a token's slots + logistic(shared_gate) * shared_rows)
STRUCT Combination {
  View weights;
  View residual;
  float scale;
  View shared_rows;
  View shared_gate;  // [T, 1]
};

STRUCT RouteArguments {
  View logits;  // [T, parts, E], to be summed over the parts
  View logit_bias;
  View bias;
  View ids;
  View weights;
  uint parts;
  uint top_k;
  uint normalized;
  uint sigmoid;
  uint groups;
  uint top_groups;
  float scale;
};

// A short dispatch waits for each 256 bytes that it reads, so what all calls need comes first.
STRUCT MatmulArguments {
  Wide order;  // the slots, sorted by expert
  Wide tiles;  // expert, first place in the order, count, and padding
  Wide codebook;
  Wide first_scales;  // optional f32 [E]
  Wide second_scales;
  uint row_bytes;
  uint row_blocks;   // workgroups that share the N rows
  uint parts;        // into which K is cut
  uint turns;        // blocks of rows for a vector workgroup, or workgroups for a sorted tile
  uint plain_input;  // x and the norm's weight are f32, aligned to 16 bytes, and in whole runs
  float eps;
  View x;  // [T, k, K]
  View norm_weight;
  View first;   // [E, N, K]
  View result;  // [T, k, N], or [T, N] with a combination, or [T, parts, N] from tiles
  View second;  // the up bank, if first is the gate
  Slots slots;
  Combination combination;
  View factors;  // [T, k, 1], which undo the scaling of form_halves
  View first_bias;
  View second_bias;
  Gating gating;
  RouteArguments route;  // for a vector kernel that chooses the experts itself
  Wide decoded;          // for the wide kernel, the weights of row_blocks blocks in f16
  uint first_row_block;  // of those
};

STRUCT PrepareArguments {
  View x;  // [T, inner, K]
  View norm_weight;
  View floats;  // dense rows, padded with zeros; optional
  View rounded;
  View factors;
  uint inner;
  uint padded_runs;
  float eps;
};

STRUCT SortArguments {
  Slots slots;
  Wide order;
  Wide tiles;
  uint tile_tokens;
  uint tile_count;
};

STRUCT CombineArguments {
  View rows;  // [T, k, H]
  View result;
  Slots slots;
  Combination combination;
  uint row_blocks;
};

STRUCT DecodeArguments {
  View weight;  // [any, middle, inner, K], or [inner, K] with ids
  View ids;
  View result;
  Wide codebook;
  uint middle;
  uint inner;
  uint rows;
  uint row_bytes;
  uint lanes;  // threads that share a row
  uint row_blocks;
};

STRUCT TransposedArguments {
  View x;       // [T, k, N]
  View weight;  // [E, N, K]
  View ids;     // optional
  View scales;  // optional
  View result;  // [T, k, K]
  Wide codebook;
  uint top_k;
  uint experts;
  uint row_bytes;
  uint row_blocks;
};

// How slots and positions map to a cache's first two axes. Without a table, a slot is one long page.
STRUCT Paging {
  View table;
  uint slot_count;
  uint capacity;
  uint pool_pages;
  uint page_shift;
};

// Token t goes to position positions[t] of slot slots[t], or nowhere if that lies outside the cache.
STRUCT CachePlaces {
  View slots;
  View positions;
  Paging paging;
};

STRUCT CopyArguments {
  View from;  // [T, inner, columns]
  View to;
  CachePlaces places;  // optional
  uint inner;
  uint row_blocks;
};

STRUCT GatedArguments {
  View gate;  // [T, inner, N]
  View up;
  View gate_bias;
  View up_bias;
  View result;
  Gating gating;
  uint inner;
  uint row_blocks;
  float scale;
};

STRUCT HadamardArguments {
  View x;  // [T, A, B, C]
  View signs;
  View result;
  uint inner;  // B
  uint total_quads;
  uint inverse;
  float scale;
};

STRUCT NormArguments {
  View x;
  View y;
  View result;
  View weight;
  View rows;
  View multiplier;  // the gate, or the layer scale with a stride of 0
  View scale;
  View shift;
  View bias;
  uint gated;
  uint table_rows;
  float eps;
  float out_scale;
};

STRUCT NormedResidualArguments {
  View x;
  View y;
  View y_weight;
  View other;
  View other_weight;
  View sum_weight;
  View x_scale;
  float eps;
  float y_scale;
};

STRUCT RopeArguments {
  View heads;  // [B, T, count, size]
  View bias;
  View weight;
  View cosines;  // [rows, pairs, 1]
  View sines;
  View positions;  // [B, T]
  View cache;      // optional; it gets a copy of the heads
  CachePlaces places;
  uint tokens;
  uint count;
  uint total;  // of heads
  uint lanes;  // threads that share a head
  uint table_rows;
  uint pairs;
  uint interleaved;
  uint normalized;
  float eps;
  float bias_scale;
  float scale;
};

// Of rope_plain.comp. The three are [T, heads, size], and v is only copied to its cache.
STRUCT PlainRopeArguments {
  uint tokens;
  uint q_heads;
  uint k_heads;
  uint token_heads;  // of all three
  uint table_rows;
  uint pairs;
  uint normalized;
  float eps;
  float q_scale;
  Wide q_weight;
  Wide k_weight;
  View q;
  View k;
  View v;
  View cosines;  // [rows, pairs]
  View sines;
  CachePlaces places;
  View k_cache;
  View v_cache;
};

STRUCT AttentionArguments {
  View q;  // [B, T, heads, size]
  View k;  // [B or pages, their tokens, kv_heads, size]
  View v;
  View latent_q;  // of latent attention, whose keys are only the rotated part: the queries that meet the
                  // values
  View result;
  View gate;
  View sinks;
  Paging paging;
  Wide starts;  // these three are 0 without a cache
  Wide lengths;
  Wide slots;
  Wide partials;   // [items, splits, tile_rows, quads of the result]; 0 if keys are not split
  Wide summaries;  // [items, splits, tile_rows]: the peak score and the sum of the weights
  Wide arrivals;   // [items]: zeros, which the slim kernel counts its finished splits in
  uint cached;
  uint causal;
  uint sequences;
  uint tokens;
  uint window;
  uint kv_heads;
  uint group;
  uint tiles;  // for each batch entry and key head
  uint tile_rows;
  uint tile_keys;
  uint splits;
  uint first_item;
  float scale;  // positive, and for powers of two
  float query_sign;
  float out_scale;
};

const uint probe_fill = 0;
const uint probe_read = 1;
const uint probe_copy = 2;
const uint probe_loads = 4;     // of 16 bytes, by each thread
const uint probe_round = 64;    // instructions of a thread
const uint probe_products = 4;  // of matrices, in a round

STRUCT ProbeArguments {
  Wide data;
  uint count;  // of rounds, or of the 16 bytes before a copy's target
};

STRUCT Stretches {
  Wide starts;
  Wide slots;
  Wide lengths;
  Wide token_slots;
  uint sequences;
  uint tokens;
  uint slot_count;
};

STRUCT ConvolutionArguments {
  View x;  // [T, C], or [T, heads, size] with whole quads in a head
  View weight;
  View state;
  View result;
  Stretches stretches;
  uint channel_blocks;
  uint pieces;  // of each sequence
  uint silu;
};

STRUCT DeltaArguments {
  View q;
  View k;
  View v;
  View decay;
  View decay_bias;
  View decay_scale;
  View strength;
  View norm_weight;
  View gate;
  View state;
  View result;
  Stretches stretches;
  uint heads;
  uint key_heads;
  uint tiled_heads;
  uint column_blocks;
  float eps;
  uint logistic_gate;
};

STRUCT StreamArguments {
  View x;  // [T, S, H]
  View weight;
  View y;
  View gate;
  View query;
  View key;
  View result;
  uint streams;
  uint overwrite;
  float y_scale;
  float least_affinity;
  float eps;
  float out_scale;
};

STRUCT SparseQueries {
  Paging paging;
  Wide slots;
  Wide positions;
  uint block_tokens;
};

// Of one turn of select_blocks.
STRUCT SelectionArguments {
  View q;
  View keys;
  View blocks;
  SparseQueries queries;
  Wide scores;
  uint score_bytes;  // of a token
  uint top_k;
  uint first_token;
  uint tokens;
  uint splits;
};

STRUCT SparseArguments {
  View q;
  View k;
  View v;
  View blocks;
  View gate;
  View result;
  SparseQueries queries;
  Wide partials;
  uint kv_heads;
  uint group;
  uint group_tiles;
  uint splits;
  float scale;  // positive, and for powers of two
  float query_sign;
};

const uint tile_logits = 256;  // of sample
const uint largest_tile_count = 4096;

STRUCT SampleTable {
  View entries;
  Wide rows;  // the entry of each row of logits
  uint count;
};

STRUCT SampleArguments {
  View logits;
  View adjusted;  // whole tiles, of the rows that have a table and a temperature
  View penalties;
  View top_tokens;
  View top_log_probabilities;
  SampleTable bias;
  SampleTable mask;
  SampleTable counts;
  Wide temperatures;
  Wide top_k;
  Wide top_p;
  Wide min_p;
  Wide seeds;
  Wide positions;
  Wide tokens;
  Wide log_probabilities;
  Wide tiles;
  Wide drafts;
  Wide depths;
  uint row_tiles;
};

STRUCT AcceptArguments {
  View table;
  View chosen;
  SampleTable counts;
  Wide tokens;
  Wide draws;
  Wide starts;
  Wide rows;
  Wide next_tokens;
  uint token_count;
  uint sequences;
  uint table_rows;
};

#undef STRUCT
#ifdef __cplusplus
}  // namespace gatefuse::vulkan
#endif
#endif
