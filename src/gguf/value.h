// A metadata value, as a view of its encoded bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace gatefuse::gguf {

// The numbers are GGUF's.
enum class ValueType : uint32_t { u8, i8, u16, i16, u32, i32, f32, boolean, string, array, u64, i64, f64 };

const char* type_name(ValueType type);  // "u32", "bool", "string", ...

class Value {
 public:
  // The bytes must hold one well-formed value, as the reader ensures.
  Value(ValueType type, std::span<const std::byte> bytes) : type_(type), bytes_(bytes) {}

  ValueType type() const { return type_; }
  std::span<const std::byte> bytes() const { return bytes_; }

  // Each is empty if the value is of another kind, or does not fit.
  std::optional<int64_t> integer() const;
  std::optional<uint64_t> unsigned_integer() const;
  std::optional<double> number() const;  // a float or an integer
  std::optional<bool> boolean() const;
  std::optional<std::string_view> text() const;  // raw: pass it through printable() to show it

  // A value that is no array has no elements, and its own type.
  ValueType element_type() const;
  uint64_t size() const;
  // Up to `count` elements. Strings and arrays take time that grows with `first`, so read them in one call.
  std::vector<Value> elements(uint64_t first = 0, uint64_t count = UINT64_MAX) const;

 private:
  ValueType type_;
  std::span<const std::byte> bytes_;
};

// One short printable line: 8, true, 'qwen3moe', or "151936 x string".
std::string summary(const Value& value);

}  // namespace gatefuse::gguf
