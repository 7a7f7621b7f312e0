// The header of one GGUF file: its metadata and its list of tensors.
#pragma once

#include <array>

#include "base/error.h"
#include "base/tensor.h"
#include "gguf/value.h"

namespace gatefuse::gguf {

// Far above real files. What a header declares is held against these before anything is allocated for it.
namespace limits {
inline constexpr uint64_t header_bytes = uint64_t{1} << 30;
inline constexpr uint64_t entries = 1 << 16;
inline constexpr uint64_t tensors = 1 << 20;  // also over all parts of a split model
inline constexpr uint64_t array_elements = 1 << 26;
inline constexpr uint64_t name_bytes = 65535;  // of a key or a tensor
inline constexpr int nesting = 8;              // arrays within arrays
inline constexpr uint64_t alignment = 1 << 30;
inline constexpr int64_t parts = 4096;
inline constexpr uint64_t part_bytes = uint64_t{1} << 50;
}  // namespace limits

inline constexpr uint32_t default_alignment = 32;

struct Entry {
  std::string_view key;
  Value value;
};

struct TensorInfo {
  std::string_view name;
  Type type = Type::f32;  // may be a number that find_type() does not know
  int rank = 0;
  std::array<int64_t, max_rank> sizes{};
  int part = 0;                     // which of a split model's files holds it
  uint64_t offset = 0;              // from the start of that file
  std::optional<uint64_t> bytes;    // empty for an unknown type
  const std::byte* data = nullptr;  // in the mapping

  // Row-major, which is the reverse of the file's order.
  std::span<const int64_t> shape() const { return std::span(sizes).first(rank); }
};

// Views into the bytes that it was parsed from.
struct Header {
  uint32_t version = 0;
  uint64_t alignment = default_alignment;
  std::vector<Entry> metadata;
  std::vector<TensorInfo> tensors;
};

// The first bytes of a file, or all of them.
struct FileStart {
  std::span<const std::byte> bytes;
  uint64_t file_bytes = bytes.size();
};

// The file has more of its header than was given.
struct HeaderContinues : Error {
  using Error::Error;
};

// Checks that every tensor lies within the file, and leaves their data null. `label` opens each message.
Header parse_header(FileStart file, std::string_view label);

}  // namespace gatefuse::gguf
