// One pass through a model, as operators.
#pragma once

#include "decoder/buffers.h"
#include "decoder/step_shape.h"
#include "device/device.h"

namespace gatefuse::decoder {

// [T, heads, size] out of the columns from `first` on, with a head every `step` of them.
Tensor heads_in(const Tensor& panel, int64_t first, int64_t heads, int64_t size, int64_t step);

class Program {
 public:
  Program(const Model& model, const Buffers& buffers, const Device& device, Arithmetic arithmetic,
          StepShape shape);

  // Each of these appends to `operations`.
  void embed();
  void mix(size_t layer);
  void feed_forward(size_t layer);
  // The logits of `count` of the outputs.
  void predict(int first, int count);

  std::vector<Operation> operations;
  const Tensor x;

 private:
  // out = the projections of rms(rows) norm, side by side.
  void project_normed(const Tensor& rows, const Tensor& norm, std::span<const Projection> projections,
                      const Tensor& out);
  Tensor attend(const AttentionMixer& mixer, const LayerState& caches, const Tensor& panel);
  Tensor recall(const DeltaMixer& mixer, const LayerState& states, const Tensor& panel);
  Tensor attend_gated(CachedAttention attention, const Tensor& panel);
  Tensor indices(Index index) const;
  Tensor rows_of(const Tensor& buffer, int64_t columns) const;

  const Model& model_;
  const Buffers& buffers_;
  bool fuses_;
  bool fuses_gates_;
  Arithmetic arithmetic_;
  StepShape shape_;
  Tensor normed_;
};

}  // namespace gatefuse::decoder
