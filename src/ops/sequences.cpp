#include "ops/sequences.h"

#include <algorithm>

namespace gatefuse {

StretchList Sequences::stretches(int64_t tokens, int64_t slot_count) const {
  const auto entries = [](const Tensor& array) {
    return array ? static_cast<const int32_t*>(array.data) : nullptr;
  };
  return {entries(starts),          entries(slots),
          entries(lengths),         static_cast<int>(starts.shape[0]),
          static_cast<int>(tokens), static_cast<int>(slot_count),
          entries(token_slots)};
}

void Sequences::check(Checker& checker, int64_t tokens, int64_t slot_count) const {
  checker.typed("starts", starts, Type::i32, {Checker::any});
  checker.typed("slots", slots, Type::i32, {starts.shape[0]});
  if (lengths) checker.typed("lengths", lengths, Type::i32, {starts.shape[0]});
  if (token_slots) checker.typed("token_slots", token_slots, Type::i32, {tokens});
  constexpr int64_t most = 1 << 30;
  checker.require(std::max({tokens, slot_count, starts.shape[0]}) <= most, "starts", "expected at most ",
                  most, " tokens, slots and sequences, got ", tokens, ", ", slot_count, " and ",
                  starts.shape[0]);
}

}  // namespace gatefuse
