// What the layers kernel takes: a list of stages, each of which reads the results of the one before.
//
// Results pass through the mail, a buffer in which every value of a launch has a word of its own. An `int`
// that is said to lie in the mail counts words from its start.
#pragma once

#include <vector_types.h>

#include "backends/cuda/matmul/vector/arguments.h"
#include "backends/cuda/page_table.h"

namespace gatefuse::cuda::layers {

struct Block {
  static constexpr int workers = 16;  // warps
  static constexpr int copiers = 4;   // warps
  static constexpr int worker_threads = 32 * workers;
  static constexpr int copier_threads = 32 * copiers;
  static constexpr int threads = worker_threads + copier_threads;
  static constexpr int strip_places = 2 * warp_pairs;
  static constexpr int place_sums = workers + 4;  // the padding spreads the places over the banks
  static constexpr int strip_sums = strip_places * place_sums;
  static constexpr int most_strips = worker_threads / strip_places;  // of one stage
  static constexpr int bays = 2 * copiers;                           // of the ring, for a parcel each
  static constexpr int most_parcel_units = 16;
};

inline constexpr int absent = -1;  // of a place in the mail

// For numbers whose product with the divisor is below 2^31.
struct SmallDivisor {
  int divisor;
  uint32_t reciprocal;

  static SmallDivisor of(int divisor) { return {divisor, divide_up(1U << 31, divisor)}; }
#ifdef __CUDACC__
  __device__ __forceinline__ int quotient(int number) const { return __umulhi(2 * number, reciprocal); }
#endif
};

// A number of strips that are dealt out to the blocks in turn.
struct Deal {
  int each;
  int larger_blocks;  // that get one more

  static Deal of(int strips, int blocks) { return {strips / blocks, strips % blocks}; }
  GATEFUSE_INLINE int of_block(int block) const { return each + (block < larger_blocks ? 1 : 0); }
};

// A strip is up to 16 neighbouring rows, up to 8 of gate with those of up, or one row of floats. A parcel is
// some spans of a strip, or the whole strip of some slots, and a unit is one of its spans.
struct Matrix {
  const char* sides[2];
  int64_t expert_strides[2];
  const float* biases[2];   // optional [E, N]
  const float* scales[2];   // optional [E]
  const float* out_scales;  // optional [E]: those of the matrix that takes its results
  int row_stride;
  int row_bytes;
  int rows;
  int columns;
  int slots;
  int strip_rows;
  SmallDivisor slot_strips;
  int first_strip;  // among those of its stage
  Deal strips_before;
  Deal strips_through;
  int strip_slots;
  SmallDivisor strip_parcels;
  SmallDivisor row_parcels;
  SmallDivisor spans;
  int first_input_span;
  int span_bytes;
  int parcel_spans;
  int parcel_slots;
  int slot_bytes;  // of a parcel
  int side_bytes;  // from a parcel's first side to its second
  int pitch;       // between its rows; it has row_stride's remainder by 16
  int out;         // [slots, N] in the mail
  uint8_t format;
  bool is_routed;
  bool packed;  // a side is copied in one piece, as it is wherever a parcel has several slots
};

// An Adapter, of a product without slots. Its rank is 0 if there is none.
struct SideProduct {
  const uint16_t* down;
  const char* up;  // the rows of all matrices, or those of gate and then of up
  int up_stride;
  int ranks;  // no more than there are blocks
  int inner;  // [ranks] in the mail
};

// One row, and then one for each slot.
struct Input {
  const float* norm_weight;  // optional
  int values;                // in the mail
  int spans;                 // of all rows
  int first_columns;
  int first_spans;
  int slot_columns;
  SmallDivisor slot_spans;
  bool keeps_floats;
};

struct Choice {
  const float* selection_bias;  // optional
  int logits;                   // in the mail
  int shared_logit;             // optional
  int experts;
  int top_k;
  Score score;
  float scale;
  bool normalize;
};

// out = residual + scale (activation of) (sum / rms + bias). Its 32 bytes are read at once.
struct alignas(16) Ending {
  Activation activation;
  float inverse_columns;  // 0 without a norm
  float eps;
  float scale;
};

// The strips of all matrices are dealt out to the blocks in turn. If it `combines`, a strip has the same rows
// of all slots of all matrices.
struct Product {
  Matrix matrices[VectorBlock::most_matrices];
  Input input;
  SideProduct adapter;
  Choice choice;
  Ending ending;
  float* result;  // optional: gets what the mail does
  int matrix_count;
  Deal strips;
  int strip_units;
  int residual;  // optional, in the mail
  bool gated;
  bool combines;
  bool routes;  // and finds its input staged, by the router
};

// The norms, the rotation, the cache's new entry and attention.
struct Attention {
  static constexpr int tile_rows = 8;
  static constexpr int tile_keys = 16;
  static constexpr int warp_columns = 64;
  static constexpr int largest_head = 256;
  static constexpr int record_words = 12;  // of four partial results

  char* caches[2];
  int64_t page_stride;
  int token_stride;
  int head_stride;
  int head_bytes;
  PageTable table;
  int capacity;
  int slot_count;
  int window;
  const float* norm_weights[2];  // optional, of q and k
  const float* angles[2];        // cosines and sines
  const float* sinks;            // optional
  int angle_rows;
  int angle_stride;
  int pairs;  // a multiple of 4
  int kv_heads;
  int group;
  SmallDivisor group_tiles;
  SmallDivisor tiles;  // of all groups
  int size_bits;
  int most_splits;
  int q;  // in the mail, as are the next four
  int k;
  int v;
  int gate;  // optional
  int out;
  int query_step;  // from head to head of q and of the gate
  float eps;
  float scale;  // for powers of 2
  bool packed;  // the caches are Q8_0, and not F16
  bool norm;
  bool interleaved;
};

// The convolution, the delta rule, its norm and its gate.
struct Delta {
  static constexpr int largest_head = 128;
  static constexpr int width = 4;

  float* state;  // dense [slots, heads, key size, value size]
  float* past;   // dense [slots, width - 1, channels]
  int64_t state_stride;
  int64_t past_stride;
  const float* taps;  // dense [channels, width]
  const float* norm_weight;
  const float* decay_bias;
  const float* decay_scale;
  uint32_t* arrivals;
  int heads;
  int key_heads;
  int key_size;
  int value_size;
  int channels;  // [q | k | v] in the mail, as are the next four
  int gate;
  int decay;
  int strength;
  int out;
  float eps;
  bool tiled_heads;
  bool logistic_gate;
};

// Memory that is brought into L2 ahead of its use.
struct Region {
  const char* data;
  int bytes;
  int slot_bytes;  // by which the slot of the recurrent state moves it
};

enum class Kind : int { product, attention, delta };

struct alignas(16) Stage {
  static constexpr int most_regions = 6;

  Kind kind;
  int region_count;
  Region regions[most_regions];  // of the next stage
  union {
    Product product;
    Attention attention;
    Delta delta;
  };
};

// Where the token stands. Each is the first entry of an array, which is null if no stage needs it.
struct TokenArrays {
  const int* start;
  const int* length;
  const int* slot;
  const int* position;
  const int* written_slot;
  const int* state_length;
  const int* state_slot;
  int state_slots;
};

struct Token {
  int keys;
  int slot;
  int position;
  int written_slot;
  int state_slot;  // negative if there is none
  bool fresh;
};

// What a worker needs to multiply the units in a bay.
struct alignas(16) Parcel {
  uint32_t sides[2];  // the addresses of their first rows
  uint16_t pitch;
  uint16_t slot_bytes;
  uint8_t first_input_span;
  uint8_t strip;
  int values;  // of a row, from the parcel's first span on
  SmallDivisor spans;
};

inline constexpr int queued_stages = 4;

// The start of a block's shared memory. The sums, the scratch and the ring follow.
struct alignas(128) Memory {
  Parcel parcels[Block::bays];
  uint32_t labels[Block::bays];
  Stage stages[2][queued_stages];  // of the workers and of the copiers
  uint64_t barriers[Block::bays][2];
  Choices chosen;
  float4 corrections[Delta::largest_head / 4];
  float4 squares[Block::workers / 4];
  float inner_parts[Block::workers];
  float logits[few_experts];
  float scores[few_experts];
  float shared_weight;
  bool is_last;
  Token token;
};

struct AttentionScratch {
  // The queries as halves, and the key and the value as the cache has them. The padding spreads them over the
  // banks.
  alignas(16) uint16_t heads[Attention::tile_rows + 2][Attention::largest_head + 32];
  union {
    float4 scores[2][32];
    float4 values[Attention::tile_rows][Attention::warp_columns / 4 + 1];
  } of_warps[Block::workers];
  float2 summaries[Block::workers][Attention::tile_rows];
};

struct DeltaScratch {
  float4 convolved[3][Delta::largest_head / 4];
  float4 products[Block::workers][2][Delta::largest_head / 4];  // of the state with k and with q
  float2 gates;  // the share of the state that is kept, and the strength
};

struct Arguments {
  const Stage* stages;
  int stage_count;
  float* mail;
  int partials;  // of attention, in the mail; all layers use the same
  TokenArrays token;
  int scratch_offset;
  int ring_offset;
  int bay_bytes;
};

// Empties the mail, and puts x at its start.
struct Opening {
  float* mail;
  int words;  // a multiple of 4
  const float* x;
  int columns;  // likewise
};

using Kernel = void (*)(Arguments, uint64_t*);
using OpeningKernel = void (*)(Opening, uint64_t*);
Kernel kernel();
OpeningKernel opening_kernel();

}  // namespace gatefuse::cuda::layers
