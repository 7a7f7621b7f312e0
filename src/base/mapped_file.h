// A whole file, mapped read-only.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

namespace gatefuse {

class MappedFile {
 public:
  // Throws Status::io_error if the path is missing, unreadable, or no regular file.
  explicit MappedFile(const std::string& path);

  // Page-aligned, and at the same address after a move.
  std::span<const std::byte> bytes() const { return {memory_.get(), memory_.get_deleter().size}; }

 private:
  struct Unmap {
    size_t size;
    void operator()(std::byte* memory) const;
  };
  std::unique_ptr<std::byte, Unmap> memory_{nullptr, Unmap{0}};
};

// Whether anything is at the path, following links.
bool path_exists(const std::string& path);

}  // namespace gatefuse
