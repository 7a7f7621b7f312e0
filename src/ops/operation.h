// The list of operators. Each is a struct of arguments with a `name` and a `check`.
#pragma once

#include <variant>

#include "ops/combine.h"
#include "ops/dequantize.h"
#include "ops/expert_gate_up.h"
#include "ops/expert_matmul.h"
#include "ops/gather_rows.h"
#include "ops/linear.h"
#include "ops/moe_experts.h"
#include "ops/moe_layer.h"
#include "ops/route.h"

namespace gatefuse {

using Operation = std::variant<Dequantize, GatherRows, Linear, Route, ExpertMatmul, ExpertGateUp, Combine,
                               MoeExperts, MoeLayer>;

inline const char* operation_name(const Operation& operation) {
  return std::visit([](const auto& arguments) { return arguments.name; }, operation);
}

}  // namespace gatefuse
