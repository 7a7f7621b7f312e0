#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace gatefuse {
namespace {

struct Descriptor {
  int number;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

[[noreturn]] void fail_with_errno(const std::string& path, const char* action) {
  const std::string reason = std::generic_category().message(errno);
  fail(Status::io_error, printable(path), ": cannot ", action, ": ", reason);
}

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }
size_t place_in_page(const std::byte* address) { return reinterpret_cast<uintptr_t>(address) % page_bytes(); }

}  // namespace

MappedFile::MappedFile(const std::string& path) {
  if (path.empty()) fail(Status::io_error, "expected a file's path, got an empty one");
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status {};
  if (file.number < 0 || fstat(file.number, &status) != 0) fail_with_errno(path, "open");
  if (!S_ISREG(status.st_mode)) {
    fail(Status::io_error, printable(path), ": expected a file, got ",
         S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device, which cannot be mapped");
  }
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return;
  // Pages that are only read are shared with the file's cache all the same, and need no swap space.
  void* memory = mmap(nullptr, size, PROT_READ, MAP_PRIVATE | MAP_NORESERVE, file.number, 0);
  if (memory == MAP_FAILED) fail_with_errno(path, "map");
  memory_ = {static_cast<std::byte*>(memory), Unmap{size}};
  watch_ = watch_file(path, std::exchange(file.number, -1), bytes());
}

void MappedFile::Unmap::operator()(std::byte* memory) const { munmap(memory, size); }

void allow_private_writes(std::span<const std::byte> range) {
  if (range.empty()) return;
  const size_t before = place_in_page(range.data());
  auto* start = const_cast<std::byte*>(range.data()) - before;
  if (mprotect(start, before + range.size(), PROT_READ | PROT_WRITE) != 0) {
    fail(Status::out_of_memory, "cannot make a mapping writable: ", std::generic_category().message(errno));
  }
}

void release_mapped_pages(std::span<const std::byte> range) {
  const size_t skipped = (page_bytes() - place_in_page(range.data())) % page_bytes();
  if (range.size() <= skipped) return;
  const size_t whole = (range.size() - skipped) / page_bytes() * page_bytes();
  madvise(const_cast<std::byte*>(range.data()) + skipped, whole, MADV_DONTNEED);
}

void request_mapped_pages(std::span<const std::byte> range) {
  const size_t before = place_in_page(range.data());
  madvise(const_cast<std::byte*>(range.data()) - before, before + range.size(), MADV_WILLNEED);
}

bool path_exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

}  // namespace gatefuse
