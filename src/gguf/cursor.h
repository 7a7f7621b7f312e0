// Reads a header's fields in order, and never past its bytes.
#pragma once

#include <bit>
#include <cstring>

#include "base/error.h"
#include "gguf/value.h"

namespace gatefuse::gguf {

static_assert(std::endian::native == std::endian::little, "packed weights are used as stored");

// 0 for a string or an array.
size_t fixed_size(ValueType type);

class Cursor {
 public:
  // `unseen` bytes of the file follow those that are given.
  Cursor(std::span<const std::byte> bytes, std::string_view label, uint64_t unseen = 0)
      : bytes_(bytes), label_(label), file_bytes_(bytes.size() + unseen) {}

  uint64_t position() const { return position_; }
  // Names what is being read, such as a key or a tensor, in later errors. Null for nothing.
  void enter(const char* kind, std::string_view name = {});

  // Fails unless this many more bytes are there, and within the limit for a header.
  void expect(uint64_t count) const;
  std::span<const std::byte> take(uint64_t count);
  template <class Number>
  Number read() {
    Number number;
    std::memcpy(&number, take(sizeof(Number)).data(), sizeof(Number));
    return number;
  }
  uint64_t count(const char* what, uint64_t limit);
  std::string_view text(const char* what, uint64_t limit);
  ValueType value_type();
  Value value(ValueType type, int depth = 0);

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(Status::bad_file, place(), parts...);
  }

 private:
  std::string place() const;
  void skip_array(int depth);

  std::span<const std::byte> bytes_;
  std::string_view label_;
  uint64_t file_bytes_;
  uint64_t position_ = 0;
  const char* kind_ = nullptr;
  std::string_view name_;
};

}  // namespace gatefuse::gguf
