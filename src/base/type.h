// Element types. Numbers and block sizes are GGUF's; src/formats says which can be decoded.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace gatefuse {

enum class Type : int32_t {
  f32 = 0,
  f16 = 1,
  q4_0 = 2,
  q4_1 = 3,
  q5_0 = 6,
  q5_1 = 7,
  q8_0 = 8,
  q8_1 = 9,
  q2_k = 10,
  q3_k = 11,
  q4_k = 12,
  q5_k = 13,
  q6_k = 14,
  q8_k = 15,
  iq2_xxs = 16,
  iq2_xs = 17,
  iq3_xxs = 18,
  iq1_s = 19,
  iq4_nl = 20,
  iq3_s = 21,
  iq2_s = 22,
  iq4_xs = 23,
  i8 = 24,
  i16 = 25,
  i32 = 26,
  i64 = 27,
  f64 = 28,
  iq1_m = 29,
  bf16 = 30,
  tq1_0 = 34,
  tq2_0 = 35,
  mxfp4 = 39,
  nvfp4 = 40,
  q1_0 = 41,
  q2_0 = 42,
  f8_e4m3 = 43,
};

struct TypeInfo {
  Type type;
  const char* name;
  int block_values;
  int block_bytes;
  int alignment;  // of the block's widest field
};

std::span<const TypeInfo> known_types();
// Null for a number or a name (in either case) that is not known.
const TypeInfo* find_type(Type type);
const TypeInfo* find_type(std::string_view name);
// Throws for a type that is not known.
const TypeInfo& type_info(Type type);
int64_t row_bytes(Type type, int64_t values);
std::string to_text(Type type);

constexpr bool is_float(Type type) { return type == Type::f32 || type == Type::f16 || type == Type::bf16; }
// False for F8_E4M3 too, which only weights have.
inline bool is_quantized(Type type) { return type_info(type).block_values > 1; }

}  // namespace gatefuse
