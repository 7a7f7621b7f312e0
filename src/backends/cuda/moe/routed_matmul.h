// Matmuls over one set of slots, on the token kernel or on the tile kernel.
#pragma once

#include "backends/cuda/matmul/matmul.h"
#include "backends/cuda/moe/stages.h"

namespace gatefuse::cuda {

// The input of a matmul. Its prepared form is made when the tile kernel first needs it.
struct MatmulInput {
  NormedInput source;
  bool per_slot = false;
  Activations prepared;
};

inline MatmulInput input_of(const Tensor& x) { return {{view_of(x)}, x.rank == 3}; }

class RoutedMatmul {
 public:
  // With `has_ids` false it is a dense matmul.
  RoutedMatmul(Launcher& launcher, bool uses_tiles, const Slots& slots, bool has_ids);

  // Tells that the weights and the routing are older than the last kernel, so loads may start before it ends.
  void allow_early_start() { early_ = true; }
  // The token kernel then routes for itself, which saves a launch.
  void route_within(const RoutingArguments& routing) { routing_ = routing; }

  // Gives `input` room for its prepared form, and returns the arguments that fill it.
  PrepareArguments plan_preparation(MatmulInput& input, Type format);
  // Into tiles that suit the kernel which serves these banks.
  void sort(const Banks& banks);

  // On the tile kernel, empty slots are left as they were unless `clears` is set.
  void multiply(MatmulInput& input, const Banks& banks, const Tensor& out, bool clears);
  // out [T, N] = the combination of all slots. `partial_type` is that of the slots on the way.
  void multiply_and_combine(MatmulInput& input, const Banks& banks, const Combination& combination,
                            Type partial_type, const Tensor& out);

  Tensor take_slots(Type type, int64_t columns);

 private:
  void multiply_one_format(MatmulInput& input, const Banks& banks, const Tensor& out);
  TokenArguments token_arguments(const MatmulInput& input) const;

  Launcher& launcher_;
  bool uses_tiles_;
  Slots slots_;

  bool has_ids_;
  bool early_ = false;
  RoutingArguments routing_;
  SortedSlots sorted_;
  int sorted_tile_tokens_ = 0;
};

}  // namespace gatefuse::cuda
