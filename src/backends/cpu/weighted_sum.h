#pragma once

#include "backends/cpu/context.h"

namespace gatefuse::cpu {

// The weighted sum of a token's rows, in the order that they were added.
class WeightedSum {
 public:
  void add(const Tensor& tensor, const std::byte* row, float weight) {
    terms_[count_++] = {&tensor, row, weight};
  }

  // The row that is written may be one of the terms.
  void write(const Context& context, const Tensor& out, std::byte* row) const {
    for_pieces(out.columns(), [&](int64_t first, int count) {
      float totals[piece_values] = {};
      float buffer[piece_values];
      for (const Term& term : std::span(terms_, count_)) {
        context.kernels.accumulate(context.view(*term.tensor, term.row, first, count, buffer), term.weight,
                                   count, totals);
      }
      context.store(out, row, first, count, totals);
    });
  }

 private:
  struct Term {
    const Tensor* tensor;
    const std::byte* row;
    float weight;
  };

  Term terms_[max_top_k + 2];  // with a shared expert and a residual
  size_t count_ = 0;
};

}  // namespace gatefuse::cpu
