// The matmuls of whole banks: they share panels out among the threads, and apply an epilogue.
#pragma once

#include "backends/cpu/inputs.h"

namespace gatefuse::cpu {

// Where the results go: row `slot` of a tensor, or the row of the slot's position in the schedule.
struct Destination {
  Tensor rows;
  bool by_position = false;
};

// out = weight x + bias. Empty slots are left as they are.
void project(const Context& context, const Schedule& schedule, const Bank& bank, const Destination& out);

// out = activation(gate x + bias, up x + bias).
void project_gated(const Context& context, const Schedule& schedule, const Bank& gate, const Bank& up,
                   const Activation& activation, const Destination& out);

// A down projection, whose slots are weighted by weights[slot].
struct Term {
  const Schedule* schedule;
  const Bank* bank;
  const float* weights;
};

// out[token] = residual[token] + scale * the sum of the token's weighted slots over all terms.
//
// A thread takes some columns through every expert, so no slot's result is ever stored, and a token's slots
// are added in order of expert whatever the threads and the other tokens do.
class WeightedSum {
 public:
  WeightedSum(Context& context, const Tensor& out);
  // The residual may be left out.
  void run(const Context& context, std::span<const Term> terms, const Tensor& residual, float scale) const;

 private:
  void add_term(const Context& context, const Term& term, int64_t begin, int64_t end) const;
  void write(const Context& context, const Tensor& residual, float scale, int64_t begin, int64_t end) const;

  Tensor out_;
  int64_t panels_;
  int64_t panel_values_;
  float* totals_;  // [panel, token, row of the panel]
};

}  // namespace gatefuse::cpu
