// Matmuls over one set of slots, on the token kernel, or sorted into tiles.
#pragma once

#include <optional>

#include "backends/cuda/matmul/matmul.h"
#include "backends/cuda/moe/stages.h"

namespace gatefuse::cuda {

// The input of a matmul. Its prepared form is made when the tile kernel first needs it.
struct MatmulInput {
  NormedInput source;
  bool per_slot = false;
  Activations prepared;
  bool is_prepared = false;  // or else it only has its room
  bool is_old = false;       // a row for each token, which an earlier kernel of the operator has waited for
};

inline MatmulInput input_of(const Tensor& x) { return {{view_of(x)}, x.rank == 3}; }

enum class Way {
  token,
  tiles,           // on the stream kernel where that is faster, and otherwise on the tile kernel
  invariant_tiles  // always on the tile kernel
};

inline int64_t expert_bytes(const Tensor& bank) { return bank.shape[bank.rank - 2] * bank.row_bytes(); }
inline Slots dense_slots(const Tensor& x) { return {{}, static_cast<int>(x.shape[0])}; }

// For a matmul, or for the gate and the down of a feed-forward layer.
Way choose_way(const Gpu& gpu, const Arithmetic& arithmetic, int64_t tokens, int64_t top_k,
               std::initializer_list<Tensor> banks);
// Of values between two kernels. Both have f32's range.
Type intermediate_type(const Arithmetic& arithmetic, Way way);

class RoutedMatmul {
 public:
  // With `has_ids` false it is a dense matmul.
  RoutedMatmul(Launcher& launcher, Way way, Precision precision, const Slots& slots, bool has_ids);

  bool uses_tiles() const { return way_ != Way::token; }
  const char* kernel_name() const;  // of the latest matmul

  // Tells that the weights and the routing are older than the last kernel, so loads may start before it ends.
  void allow_early_start() { early_ = true; }

  // The token kernel then routes for itself, which saves a launch.
  void route_within(const RoutingArguments& routing) { routing_ = routing; }

  // Gives `input` room for its prepared form, and returns the arguments that fill it.
  PrepareArguments plan_preparation(MatmulInput& input, Type format);
  // Into tiles that suit the tile kernel which serves these banks, if one does.
  void sort(const MatmulInput& input, const Banks& banks);

  // On the tile kernel, empty slots are left as they were unless `clears` is set.
  void multiply(MatmulInput& input, const Banks& banks, const Tensor& out, bool clears);
  // out [T, N] = the combination of all slots. `partial_type` is that of the slots on the way.
  void multiply_and_combine(MatmulInput& input, const Banks& banks, const Combination& combination,
                            Type partial_type, const Tensor& out);

  bool streams(const MatmulInput& input, const Banks& banks) const;
  // In the place of `multiply`, for a matmul of one format that streams. The caller launches it.
  StreamMatmul plan_stream(MatmulInput& input, const Banks& banks, const Tensor& out,
                           const Combination& combination = {});
  // It shares the launch of the next matmul, which must stream.
  void bring_along(const StreamMatmul& companion) { companion_ = companion; }

  Tensor take_slots(Type type, int64_t columns);

 private:
  void multiply_one_format(MatmulInput& input, const Banks& banks, const Tensor& out,
                           const Combination& combination = {});
  const SortedSlots& reserve_sorted();
  float* take_part_sums(const Banks& banks);
  void reserve_prepared(MatmulInput& input, Type format);
  void tile(MatmulInput& input, const Banks& banks, const Combination& combination, const Tensor& out);
  int tile_parts(const Banks& banks, const Combination& combination, const Tensor& out) const;
  TokenArguments token_arguments(const MatmulInput& input) const;

  Launcher& launcher_;
  Way way_;
  bool in_bytes_;  // with quantized weights
  Slots slots_;
  bool has_ids_;
  bool early_ = false;
  bool streamed_ = false;
  Order order_ = Order::interleaved;  // of the latest tiles
  Occupation occupation_;
  RoutingArguments routing_;
  std::optional<SortedSlots> sorted_;
  int sorted_tile_tokens_ = 0;
  std::optional<StreamMatmul> companion_;
};

}  // namespace gatefuse::cuda
