// What the vector kernel takes.
#pragma once

#include "backends/cuda/matmul/token/arguments.h"

namespace gatefuse::cuda {

struct VectorBlock {
  static constexpr int multipliers = 12;  // warps
  static constexpr int copiers = 4;       // warps
  static constexpr int threads = 32 * (multipliers + copiers);
  static constexpr int most_matrices = 4;
  static constexpr int most_strips = 24;
  static constexpr int most_stages = 16;
  static constexpr int most_input_spans = 112;
  static constexpr int strip_sums = 2 * warp_pairs * multipliers;
};

// A span of the activations in shared memory: an IntegerSpan of each lane.
struct alignas(16) StagedSpan {
  uint32_t words[32][4];
  int sums[16];
  float scale;
};

// The head of a stage. A parcel is some spans of one slot's strip.
struct alignas(128) Parcel {
  uint32_t rows[warp_pairs][2];  // their addresses
  Type format;
  int spans;  // none for an empty slot
  int values;
  int first_input_span;
  int strip;         // whose sums it adds to
  float weights[2];  // of each side
};

// All of one output but its sum.
struct VectorOutput {
  char* address;  // null if there is none
  int row;
  int16_t matrix;
  int16_t slot;
  float bias;
  float residual;
};

// The start of a block's shared memory. The ring, the activations, the sums and the outputs follow.
struct alignas(128) VectorMemory {
  uint64_t barriers[VectorBlock::most_stages][2];
  Choices chosen;
  float scores[few_experts];
  float squares[VectorBlock::multipliers];
};

// Blocks share a matrix out by panels, which are 8 rows, of gate and of up if there are both, or one row of
// floats. Unless the slots are combined, each has its own panels.
struct VectorMatrix {
  Weights weights;
  Type format;
  bool has_floats;
  bool is_routed;
  int slots;
  Divisor slot_panels;
  int block_panels;
  int larger_blocks;  // that have one panel more
  int span_bytes;
  int parcel_spans;
  int row_parcels;
  Staging staging;
  int first_input_span;
  View x;          // f32 [1, slots, K] if the slots are combined, and else the same [1, K] for all matrices
  View biases[2];  // optional [E, N], one for each side
  ExpertScales scales;
  View out;  // [1, slots, N], or the same [1, N] for all matrices if the slots are combined
};

// What all matrices of a launch have in common.
struct VectorCall {
  bool combines = false;      // all slots of all matrices into one row
  bool early = false;         // the weights do not come from a kernel that may still run
  bool routes_early = false;  // nor does the routing
  View norm_weight;           // optional f32
  float eps = 0;
  Slots slots;
  RoutingArguments routing;  // if it has logits, it takes the place of slots.ids and combination.weights
  Combination combination;   // a matrix that is not routed is its shared expert
};

struct VectorArguments : VectorCall {
  VectorMatrix matrices[VectorBlock::most_matrices];
  int matrix_count;
  bool gated;
  bool has_floats;
  Activation activation;
  int input_spans;
  int stages;
  int stage_bytes;
  int lead_parcels;  // the next kernel starts when so many are left; at once, if this is 0
  int teams;  // of multipliers, which take the parcels in turn; several only if all parcels fit the ring
  int team_warps;
  int strips;  // that a block has room for; an even number, so that whole warps finish them

  GATEFUSE_INLINE bool releases_at_once() const { return lead_parcels == 0; }
};

using VectorKernel = void (*)(VectorArguments, uint64_t*);
VectorKernel vector_kernel();

}  // namespace gatefuse::cuda
