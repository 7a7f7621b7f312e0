#include "ops/accept_drafts.h"

namespace gatefuse {

void AcceptDrafts::check(Checker& checker) const {
  constexpr int64_t any = Checker::any;
  checker.typed("tokens", tokens, Type::i32, {any});
  checker.typed("draws", draws, Type::i32, {tokens.shape[0]});
  checker.typed("starts", starts, Type::i32, {any});
  const int64_t sequences = starts.shape[0];
  checker.typed("rows", rows, Type::i32, {sequences});
  checker.typed("next_tokens", next_tokens, Type::i32, {sequences});
  checker.writes(rows);
  checker.writes(next_tokens);
  if (table || chosen) {
    checker.typed("table", table, Type::i32, {any, tokens.shape[0]});
    checker.typed("chosen", chosen, Type::i32, {table.shape[0], sequences});
    checker.writes(chosen);
  }
  if (counts || count_rows) {
    checker.typed("counts", counts, Type::i32, {any, any});
    checker.typed("count_rows", count_rows, Type::i32, {sequences});
    if (sequences != 0) checker.writes(counts);
  }
  constexpr int64_t most = 1 << 30;
  for (const auto& [argument, tensor] :
       {std::pair{"tokens", &tokens}, {"starts", &starts}, {"table", &table}, {"counts", &counts}}) {
    checker.require(tensor->shape[0] <= most && tensor->shape[1] <= most, argument, "expected at most ", most,
                    " entries along an axis, got ", *tensor);
  }
}

Acceptance::Integers::Integers(const Tensor& tensor)
    : data(tensor.at()),
      stride(tensor.rank == 2 ? tensor.strides[0] : 0),
      rows(tensor ? static_cast<int>(tensor.rows()) : 0),
      columns(tensor ? static_cast<int>(tensor.columns()) : 0) {}

Acceptance::Acceptance(const AcceptDrafts& call)
    : tokens_(call.tokens),
      draws_(call.draws),
      starts_(call.starts),
      rows_(call.rows),
      next_tokens_(call.next_tokens),
      table_(call.table),
      chosen_(call.chosen),
      counts_(call.counts),
      count_rows_(call.count_rows) {}

}  // namespace gatefuse
