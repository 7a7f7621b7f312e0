#include "base/type.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"

namespace gatefuse {
namespace {

constexpr auto types = std::to_array<TypeInfo>({
    {Type::f32, "F32", 1, 4, 4},
    {Type::f16, "F16", 1, 2, 2},
    {Type::q4_0, "Q4_0", 32, 18, 2},
    {Type::q4_1, "Q4_1", 32, 20, 2},
    {Type::q5_0, "Q5_0", 32, 22, 2},
    {Type::q5_1, "Q5_1", 32, 24, 2},
    {Type::q8_0, "Q8_0", 32, 34, 2},
    {Type::q8_1, "Q8_1", 32, 36, 2},
    {Type::q2_k, "Q2_K", 256, 84, 2},
    {Type::q3_k, "Q3_K", 256, 110, 2},
    {Type::q4_k, "Q4_K", 256, 144, 2},
    {Type::q5_k, "Q5_K", 256, 176, 2},
    {Type::q6_k, "Q6_K", 256, 210, 2},
    {Type::q8_k, "Q8_K", 256, 292, 4},
    {Type::iq2_xxs, "IQ2_XXS", 256, 66, 2},
    {Type::iq2_xs, "IQ2_XS", 256, 74, 2},
    {Type::iq3_xxs, "IQ3_XXS", 256, 98, 2},
    {Type::iq1_s, "IQ1_S", 256, 50, 2},
    {Type::iq4_nl, "IQ4_NL", 32, 18, 2},
    {Type::iq3_s, "IQ3_S", 256, 110, 2},
    {Type::iq2_s, "IQ2_S", 256, 82, 2},
    {Type::iq4_xs, "IQ4_XS", 256, 136, 2},
    {Type::i8, "I8", 1, 1, 1},
    {Type::i16, "I16", 1, 2, 2},
    {Type::i32, "I32", 1, 4, 4},
    {Type::i64, "I64", 1, 8, 8},
    {Type::f64, "F64", 1, 8, 8},
    {Type::iq1_m, "IQ1_M", 256, 56, 2},
    {Type::bf16, "BF16", 1, 2, 2},
    {Type::tq1_0, "TQ1_0", 256, 54, 2},
    {Type::tq2_0, "TQ2_0", 256, 66, 2},
    {Type::mxfp4, "MXFP4", 32, 17, 1},
    {Type::nvfp4, "NVFP4", 64, 36, 2},
    {Type::q1_0, "Q1_0", 128, 18, 2},
    {Type::q2_0, "Q2_0", 64, 18, 2},
    {Type::f8_e4m3, "F8_E4M3", 1, 1, 1},
});

// Every argument of every call is looked up here.
constexpr auto types_by_number = [] {
  std::array<const TypeInfo*, static_cast<size_t>(types.back().type) + 1> table{};
  for (const TypeInfo& info : types) table[static_cast<size_t>(info.type)] = &info;
  return table;
}();

}  // namespace

std::span<const TypeInfo> known_types() { return types; }

const TypeInfo* find_type(Type type) {
  const auto number = static_cast<size_t>(type);
  return number < types_by_number.size() ? types_by_number[number] : nullptr;
}

const TypeInfo* find_type(std::string_view name) {
  const auto same = [](unsigned char given, char known) { return std::toupper(given) == known; };
  for (const TypeInfo& info : types) {
    const std::string_view known = info.name;
    if (std::equal(name.begin(), name.end(), known.begin(), known.end(), same)) return &info;
  }
  return nullptr;
}

const TypeInfo& type_info(Type type) {
  const TypeInfo* info = find_type(type);
  if (info == nullptr) fail(Status::invalid_argument, "unknown ", type);
  return *info;
}

int64_t row_bytes(Type type, int64_t values) {
  const TypeInfo& info = type_info(type);
  return values / info.block_values * info.block_bytes;
}

std::string to_text(Type type) {
  const TypeInfo* info = find_type(type);
  return info != nullptr ? info->name : join_text("type ", static_cast<int32_t>(type));
}

}  // namespace gatefuse
