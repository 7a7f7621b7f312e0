#include "gguf/cursor.h"

#include "base/text.h"
#include "gguf/header.h"

namespace gatefuse::gguf {

size_t fixed_size(ValueType type) {
  constexpr std::array<size_t, 13> sizes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
  return sizes.at(static_cast<size_t>(type));
}

void Cursor::enter(const char* kind, std::string_view name) {
  kind_ = kind;
  name_ = name;
}

std::string Cursor::place() const {
  return join_text(label_, ": ", kind_ != nullptr ? join_text(kind_, " ", in_quotes(name_), ": ") : "");
}

void Cursor::expect(uint64_t count) const {
  if (count > limits::header_bytes - position_) {
    refuse("the header is past the limit of ", limits::header_bytes, " bytes");
  }
  if (count > file_bytes_ - position_) {
    fail(Status::bad_file, label_, ": the file ends within its header: expected at least ", position_ + count,
         " bytes, got ", file_bytes_, "; is it an unfinished download?");
  }
  if (count > bytes_.size() - position_) {
    throw HeaderContinues(Status::bad_file, join_text(label_, ": the header has at least ", position_ + count,
                                                      " bytes, of which ", bytes_.size(), " were given"));
  }
}

std::span<const std::byte> Cursor::take(uint64_t count) {
  expect(count);
  position_ += count;
  return bytes_.subspan(position_ - count, count);
}

uint64_t Cursor::count(const char* what, uint64_t limit) {
  const auto declared = read<uint64_t>();
  if (declared > limit) refuse(declared, " ", what, " are past the limit of ", limit);
  return declared;
}

std::string_view Cursor::text(const char* what, uint64_t limit) {
  const auto bytes = take(count(what, limit));
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

ValueType Cursor::value_type() {
  const auto type = static_cast<ValueType>(read<uint32_t>());
  if (type > ValueType::f64) refuse("expected a value type from 0 to 12, got ", static_cast<uint32_t>(type));
  return type;
}

Value Cursor::value(ValueType type, int depth) {
  const uint64_t start = position_;
  if (type == ValueType::array) {
    skip_array(depth + 1);
  } else if (type == ValueType::string) {
    text("bytes in a string", limits::header_bytes);
  } else {
    take(fixed_size(type));
  }
  return {type, bytes_.subspan(start, position_ - start)};
}

void Cursor::skip_array(int depth) {
  if (depth > limits::nesting) refuse("arrays are nested past the limit of ", limits::nesting);
  const ValueType type = value_type();
  const uint64_t size = count("elements in an array", limits::array_elements);
  if (fixed_size(type) != 0) {
    take(size * fixed_size(type));
    return;
  }
  expect(size * sizeof(uint64_t));
  for (uint64_t index = 0; index < size; ++index) value(type, depth);
}

}  // namespace gatefuse::gguf
