// A GGUF model, in one file or several. All its methods may be called from several threads at once.
#pragma once

#include <map>
#include <mutex>

#include "base/mapped_file.h"
#include "gguf/header.h"

namespace gatefuse::gguf {

// Every key, name, value and view that it gives lives as long as it does.
class File {
 public:
  struct Part {
    std::string path;
    uint64_t bytes = 0;
    std::span<const std::byte> known;  // all of them, unless the file has only headers
  };

  // Any part of a split model opens the whole. Throws Status::io_error or Status::bad_file.
  explicit File(const std::string& path);
  // One whole file in memory that the caller keeps.
  File(std::span<const std::byte> bytes, const std::string& name);
  // Only the headers, from the start of each part in order, in memory that the caller keeps. Throws
  // HeaderContinues where a start is too short.
  File(const std::string& name, std::span<const FileStart> starts);

  // Without data, tensors have addresses that tell them apart and must not be read.
  bool has_data() const { return has_data_; }
  File headers() const;  // it must not outlive this file

  const std::string& label() const { return label_; }  // the path given, printable
  std::span<const Part> parts() const { return parts_; }
  uint32_t version() const { return header_.version; }
  uint64_t alignment() const { return header_.alignment; }
  std::span<const Entry> metadata() const { return header_.metadata; }  // the first part's, in its order
  std::span<const TensorInfo> tensors() const { return header_.tensors; }

  // Throws Status::io_error if a part was overwritten or cut short since it was opened.
  void check_unchanged() const;

  // Null if there is none.
  const Value* find_value(std::string_view key) const;
  const TensorInfo* find_tensor(std::string_view name) const;

  // The names that start so, in order.
  std::vector<std::string_view> keys_with(std::string_view prefix) const;
  std::vector<std::string_view> tensors_with(std::string_view prefix) const;

  // Empty if the key is absent. A value of another kind throws Status::bad_file.
  std::optional<int64_t> integer(std::string_view key) const;
  std::optional<double> number(std::string_view key) const;
  std::optional<bool> boolean(std::string_view key) const;
  std::optional<std::string_view> text(std::string_view key) const;

  // The tensor as mapped, read-only; or a copy, where the file's alignment is too small for its type.
  // Throws Status::unsupported for an unknown type.
  Tensor view(const TensorInfo& tensor) const;

 private:
  void map_other_parts();
  void join_parts();
  void index();

  std::string label_;
  bool has_data_ = true;
  std::vector<Part> parts_;
  std::vector<MappedFile> mappings_;
  Header header_;
  std::map<std::string_view, const Value*> values_;
  std::map<std::string_view, const TensorInfo*> tensors_;
  mutable std::mutex copies_mutex_;
  mutable std::map<const TensorInfo*, std::vector<std::byte>> aligned_copies_;
};

}  // namespace gatefuse::gguf
