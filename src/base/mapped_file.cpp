#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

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

}  // namespace

MappedFile::MappedFile(const std::string& path) {
  if (path.empty()) fail(Status::io_error, "expected a file's path, got an empty one");
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status {};
  if (file.number < 0 || fstat(file.number, &status) != 0) fail_with_errno(path, "open");
  if (!S_ISREG(status.st_mode)) {
    fail(Status::io_error, printable(path), ": expected a file, got ",
         S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device, which cannot be mapped");
  }
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return;
  void* memory = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.number, 0);
  // Some file systems in user space offer only private mappings.
  if (memory == MAP_FAILED) memory = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number, 0);
  if (memory == MAP_FAILED) fail_with_errno(path, "map");
  memory_ = {static_cast<std::byte*>(memory), Unmap{size}};
}

void MappedFile::Unmap::operator()(std::byte* memory) const { munmap(memory, size); }

bool path_exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

}  // namespace gatefuse
