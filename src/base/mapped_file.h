// A whole file, mapped read-only. check_source() tells whether what was read from it can be trusted.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "base/file_watch.h"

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
  std::unique_ptr<WatchedFile, EndWatch> watch_;  // ends before the mapping
};

// For ranges of a MappedFile. Writes go to copies of the pages and never to the file. Releasing takes the
// range's whole pages out of the process's memory, and any writes with them; the next read maps them again.
void allow_private_writes(std::span<const std::byte> range);
void release_mapped_pages(std::span<const std::byte> range);
// Has the system start to read the range's pages, if they are not in memory.
void request_mapped_pages(std::span<const std::byte> range);

// Whether anything is at the path, following links.
bool path_exists(const std::string& path);

}  // namespace gatefuse
