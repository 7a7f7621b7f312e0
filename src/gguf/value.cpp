#include "gguf/value.h"

#include <algorithm>

#include "base/text.h"
#include "gguf/cursor.h"
#include "gguf/header.h"

namespace gatefuse::gguf {
namespace {

Cursor cursor_over(const Value& value) { return {value.bytes(), "metadata"}; }

template <class Number>
Number as(const Value& value) {
  return cursor_over(value).read<Number>();
}

}  // namespace

const char* type_name(ValueType type) {
  constexpr std::array names{"u8",   "i8",     "u16",   "i16", "u32", "i32", "f32",
                             "bool", "string", "array", "u64", "i64", "f64"};
  return names.at(static_cast<size_t>(type));
}

std::optional<int64_t> Value::integer() const {
  if (type_ == ValueType::u8) return as<uint8_t>(*this);
  if (type_ == ValueType::i8) return as<int8_t>(*this);
  if (type_ == ValueType::u16) return as<uint16_t>(*this);
  if (type_ == ValueType::i16) return as<int16_t>(*this);
  if (type_ == ValueType::u32) return as<uint32_t>(*this);
  if (type_ == ValueType::i32) return as<int32_t>(*this);
  if (type_ == ValueType::i64 || (type_ == ValueType::u64 && as<int64_t>(*this) >= 0))
    return as<int64_t>(*this);
  return {};
}

std::optional<uint64_t> Value::unsigned_integer() const {
  if (type_ == ValueType::u64) return as<uint64_t>(*this);
  if (const auto whole = integer(); whole && *whole >= 0) return *whole;
  return {};
}

std::optional<double> Value::number() const {
  if (type_ == ValueType::f32) return as<float>(*this);
  if (type_ == ValueType::f64) return as<double>(*this);
  if (type_ == ValueType::u64) return static_cast<double>(as<uint64_t>(*this));
  if (const auto whole = integer()) return static_cast<double>(*whole);
  return {};
}

std::optional<bool> Value::boolean() const {
  if (type_ != ValueType::boolean) return {};
  return as<uint8_t>(*this) != 0;
}

std::optional<std::string_view> Value::text() const {
  if (type_ != ValueType::string) return {};
  return cursor_over(*this).text("bytes in a string", limits::header_bytes);
}

ValueType Value::element_type() const {
  return type_ == ValueType::array ? cursor_over(*this).value_type() : type_;
}

uint64_t Value::size() const {
  if (type_ != ValueType::array) return 0;
  Cursor cursor = cursor_over(*this);
  cursor.value_type();
  return cursor.read<uint64_t>();
}

std::vector<Value> Value::elements(uint64_t first, uint64_t count) const {
  if (first >= size()) return {};
  Cursor cursor = cursor_over(*this);
  const ValueType type = cursor.value_type();
  count = std::min(count, cursor.read<uint64_t>() - first);
  if (fixed_size(type) != 0) {
    cursor.take(first * fixed_size(type));
  } else {
    for (uint64_t index = 0; index < first; ++index) cursor.value(type);
  }
  std::vector<Value> values;
  values.reserve(count);
  while (values.size() < count) values.push_back(cursor.value(type));
  return values;
}

std::string summary(const Value& value) {
  if (const auto text = value.text()) return in_quotes(*text);
  if (const auto flag = value.boolean()) return *flag ? "true" : "false";
  if (const auto whole = value.unsigned_integer()) return to_text(*whole);
  if (const auto negative = value.integer()) return to_text(*negative);
  if (const auto number = value.number()) return to_text(*number);
  return join_text(value.size(), " x ", type_name(value.element_type()));
}

}  // namespace gatefuse::gguf
