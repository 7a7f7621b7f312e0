#include "gguf/header.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "gguf/cursor.h"
#include "gguf/foreign.h"

namespace gatefuse::gguf {
namespace {

// With an empty name, and a one-byte value or no axes.
constexpr uint64_t smallest_entry = 8 + 4 + 1;
constexpr uint64_t smallest_tensor = 8 + 4 + 4 + 8;
// These keep every sum of an offset and a size within 63 bits.
constexpr uint64_t most_values = uint64_t{1} << 56;
constexpr uint64_t largest_offset = uint64_t{1} << 60;

uint32_t read_version(Cursor& cursor, FileStart file, std::string_view label) {
  const std::string_view magic(reinterpret_cast<const char*>(file.bytes.data()),
                               std::min<size_t>(file.bytes.size(), 4));
  if (file.file_bytes == 0 || !(std::string_view("GGUF").starts_with(magic) || magic == "FUGG")) {
    cursor.refuse("expected a GGUF file, got ", describe_foreign_file(file.bytes));
  }
  cursor.take(4);
  const auto version = cursor.read<uint32_t>();
  if (magic == "FUGG" || (version != 0 && version % 0x10000 == 0)) {
    cursor.refuse("the file has the other byte order (big-endian); gguf-convert-endian can convert it");
  }
  if (version != 2 && version != 3) {
    fail(Status::unsupported, label, ": expected GGUF version 2 or 3, got ", version);
  }
  return version;
}

void read_entry(Cursor& cursor, Header& header) {
  const std::string_view key = cursor.text("bytes in a key", limits::name_bytes);
  cursor.enter("key", key);
  const Value value = cursor.value(cursor.value_type());
  if (key == "general.alignment") {
    header.alignment = value.unsigned_integer().value_or(0);
    if (header.alignment == 0 || header.alignment > limits::alignment) {
      cursor.refuse("expected an integer from 1 to ", limits::alignment, ", got ", summary(value));
    }
  }
  header.metadata.push_back({key, value});
  cursor.enter(nullptr);
}

// Video models have convolutions of five axes. One of those has a single entry, and is left out.
void read_shape(Cursor& cursor, TensorInfo& tensor) {
  const auto rank = cursor.read<uint32_t>();
  if (rank > max_rank + 1) cursor.refuse("expected at most ", max_rank, " axes, got ", rank);
  tensor.rank = std::clamp(static_cast<int>(rank), 1, max_rank);
  tensor.sizes[0] = 1;  // a scalar has no axes
  uint64_t values = 1;
  bool has_spare = rank > max_rank;
  for (uint32_t left = rank, axis = tensor.rank; left > 0; --left) {
    const auto size = cursor.read<uint64_t>();
    if (size > most_values / values) cursor.refuse("its shape is past the limit of 2^56 values");
    values *= std::max<uint64_t>(size, 1);
    if (size == 1 && std::exchange(has_spare, false)) continue;
    if (axis == 0) cursor.refuse("expected at most ", max_rank, " axes, got ", rank);
    tensor.sizes[--axis] = static_cast<int64_t>(size);
  }
}

// Its offset still counts from the start of the data.
TensorInfo read_tensor(Cursor& cursor, uint64_t alignment) {
  TensorInfo tensor{cursor.text("bytes in a tensor's name", limits::name_bytes)};
  cursor.enter("tensor", tensor.name);
  read_shape(cursor, tensor);
  tensor.type = static_cast<Type>(cursor.read<int32_t>());
  tensor.offset = cursor.read<uint64_t>();
  if (tensor.offset > largest_offset || tensor.offset % alignment != 0) {
    cursor.refuse("expected an offset below 2^60 that is a multiple of ", alignment, ", got ", tensor.offset);
  }
  if (const TypeInfo* type = find_type(tensor.type)) {
    if (tensor.shape().back() % type->block_values != 0) {
      cursor.refuse("expected rows that are a multiple of ", type->name, "'s block size ", type->block_values,
                    ", got ", tensor.shape().back());
    }
    tensor.bytes = Tensor::dense(nullptr, tensor.type, tensor.shape()).bytes();
  }
  cursor.enter(nullptr);
  return tensor;
}

void check_apart(const Cursor& cursor, const Header& header) {
  std::vector<const TensorInfo*> order;
  for (const TensorInfo& tensor : header.tensors) {
    if (tensor.bytes.value_or(0) != 0) order.push_back(&tensor);
  }
  std::sort(order.begin(), order.end(),
            [](auto* first, auto* second) { return first->offset < second->offset; });
  for (size_t index = 1; index < order.size(); ++index) {
    const TensorInfo& before = *order[index - 1];
    if (before.offset + before.bytes.value_or(0) > order[index]->offset) {
      cursor.refuse("the tensors ", in_quotes(before.name), " and ", in_quotes(order[index]->name),
                    " overlap");
    }
  }
}

void locate_tensors(const Cursor& cursor, uint64_t file_bytes, Header& header) {
  const uint64_t start = (cursor.position() + header.alignment - 1) / header.alignment * header.alignment;
  uint64_t end = 0;
  bool end_is_known = true;
  for (TensorInfo& tensor : header.tensors) {
    tensor.offset += start;
    const uint64_t own_end = tensor.offset + tensor.bytes.value_or(0);
    if (own_end >= end) {
      end = own_end;
      end_is_known = tensor.bytes.has_value();
    }
  }
  if (end > file_bytes) {
    cursor.refuse("the file is too short: expected ", end_is_known ? "" : "at least ", end, " bytes, got ",
                  file_bytes, "; is it an unfinished download?");
  }
}

}  // namespace

Header parse_header(FileStart file, std::string_view label) {
  if (file.file_bytes < file.bytes.size() || file.file_bytes > limits::part_bytes) {
    fail(Status::invalid_argument, label, ": expected a size from the ", file.bytes.size(),
         " bytes given to the limit of ", limits::part_bytes, ", got ", file.file_bytes);
  }
  Cursor cursor(file.bytes, label, file.file_bytes - file.bytes.size());
  Header header{read_version(cursor, file, label)};
  const uint64_t tensors = cursor.count("tensors", limits::tensors);
  const uint64_t entries = cursor.count("metadata keys", limits::entries);
  cursor.expect(entries * smallest_entry + tensors * smallest_tensor);
  while (header.metadata.size() < entries) read_entry(cursor, header);
  while (header.tensors.size() < tensors) header.tensors.push_back(read_tensor(cursor, header.alignment));
  check_apart(cursor, header);
  locate_tensors(cursor, file.file_bytes, header);
  return header;
}

}  // namespace gatefuse::gguf
