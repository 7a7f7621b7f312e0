// The sizes of one pass through the layers, and the arrays that tell the device its tokens.
#pragma once

#include "base/portable.h"

namespace gatefuse::decoder {

// The arrays lie end to end, so that one upload serves them all.
enum class Index { ids, positions, token_slots, starts, lengths, slots, output_rows, end };

struct StepShape {
  int tokens = 0;
  int sequences = 0;
  int outputs = 0;  // the tokens whose logits are wanted

  int64_t count(Index index) const {
    return index <= Index::token_slots ? tokens : index <= Index::slots ? sequences : outputs;
  }
  int64_t offset(Index index) const {
    int64_t sum = 0;
    for (int i = 0; i < static_cast<int>(index); ++i) sum += round_up(count(static_cast<Index>(i)), 4);
    return sum;
  }
  int64_t size() const { return offset(Index::end); }
};

}  // namespace gatefuse::decoder
