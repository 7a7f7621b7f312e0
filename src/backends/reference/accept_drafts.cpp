#include <algorithm>

#include "backends/reference/operators.h"

namespace gatefuse::reference {

void perform(const AcceptDrafts& call) {
  const auto entry = [](const Tensor& tensor, int64_t column, int64_t row = 0) -> int32_t& {
    return reinterpret_cast<int32_t*>(tensor.at(row))[column];
  };
  const auto tokens = static_cast<int32_t>(call.tokens.shape[0]);
  const int64_t sequences = call.starts.shape[0];
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    const int32_t first = std::clamp(entry(call.starts, sequence), 0, tokens);
    const int32_t end =
        sequence + 1 < sequences ? std::min(entry(call.starts, sequence + 1), tokens) : tokens;
    const int32_t count_row = call.counts ? entry(call.count_rows, sequence) : -1;
    int32_t last = -1;
    int32_t draw = -1;
    for (int32_t token = first; token < end; ++token) {
      if (token != first && (draw < 0 || draw != entry(call.tokens, token))) break;
      last = token;
      draw = entry(call.draws, token);
      if (count_row >= 0 && count_row < call.counts.shape[0] && draw >= 0 && draw < call.counts.columns())
        entry(call.counts, draw, count_row) =
            sampling::with_another_draw(entry(call.counts, draw, count_row));
    }
    entry(call.rows, sequence) = last;
    entry(call.next_tokens, sequence) = draw;
    for (int64_t row = 0; call.table && row < call.table.shape[0]; ++row)
      entry(call.chosen, sequence, row) = last >= 0 ? entry(call.table, last, row) : -1;
  }
}

}  // namespace gatefuse::reference
