// Notices that a mapped file was overwritten or cut short, and keeps the process alive when it was.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <string>

namespace gatefuse {

struct WatchedFile;
struct EndWatch {
  void operator()(WatchedFile* file) const;
};

// Takes the descriptor over. Until the result is released, a part of the mapping that the file has lost reads
// as zeros. For that the first call installs a handler of SIGBUS, which passes other faults on.
std::unique_ptr<WatchedFile, EndWatch> watch_file(const std::string& path, int descriptor,
                                                  std::span<const std::byte> mapping);

// Throws Status::io_error if the address is in a file that changed since it was mapped. Call it after
// reading. A file that was renamed, deleted or replaced by a rename keeps its contents, and passes.
void check_source(const void* address);

// The same for the arguments of one call, with one look at each file. It allocates nothing.
class Sources {
 public:
  void add(const void* address);
  void check() const;

 private:
  std::array<const WatchedFile*, 24> files_{};
  size_t count_ = 0;
};

// Linux copies the pages of a private mapping when they are pinned. So for a range of a mapped file this
// gives a second, shared mapping of it, or null if that fails. Any other range is given back as it is.
std::shared_ptr<const std::byte> map_for_pinning(std::span<const std::byte> range);

}  // namespace gatefuse
