#include "base/file_watch.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <optional>

#include "base/error.h"
#include "base/file_pages.h"
#include "base/handler_list.h"
#include "base/text.h"

namespace gatefuse {

struct WatchedFile {
  // The size, and the time of the last write. The time of the last change would also tell of a rename.
  using Stamp = std::array<int64_t, 3>;

  std::atomic<const std::byte*> begin = nullptr;  // set last, and cleared first
  std::atomic<size_t> bytes = 0;
  std::atomic<bool> faulted = false;
  int descriptor = -1;
  std::optional<Stamp> stamp;
  std::string label;
};

namespace {

HandlerList<WatchedFile> watched;
struct sigaction earlier {};
size_t page_bytes = 0;

std::optional<WatchedFile::Stamp> stamp_of(int descriptor) {
  struct stat status {};
  if (fstat(descriptor, &status) != 0) return std::nullopt;
#ifdef __APPLE__
  const timespec written = status.st_mtimespec;
#else
  const timespec written = status.st_mtim;
#endif
  return WatchedFile::Stamp{status.st_size, written.tv_sec, written.tv_nsec};
}

size_t distance(const void* begin, const void* address) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin);
}

WatchedFile* file_at(const void* address) {
  for (auto* file = watched.first(); file != nullptr; file = file->next) {
    const std::byte* begin = file->begin;
    // Another thread may give the entry to another file meanwhile.
    if (begin != nullptr && distance(begin, address) < file->bytes && begin == file->begin) return file;
  }
  return nullptr;
}

bool replace_with_zeros(const void* address) {
  WatchedFile* file = file_at(address);
  if (file == nullptr) return false;
  file->faulted = true;
  const std::byte* begin = file->begin;
  const size_t kept = distance(begin, address) / page_bytes * page_bytes;
  return mmap(const_cast<std::byte*>(begin) + kept, file->bytes - kept, PROT_READ | PROT_WRITE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) != MAP_FAILED;
}

// Does what the system would have done without our handler.
void pass_on(int number, siginfo_t* info, void* context, bool is_fault) {
  if (earlier.sa_handler == SIG_IGN && !is_fault) return;
  const bool is_fatal = earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN;
  if (is_fatal || (earlier.sa_flags & SA_RESETHAND) != 0) std::signal(number, SIG_DFL);
  if (is_fatal) {
    std::raise(number);
  } else if ((earlier.sa_flags & SA_SIGINFO) != 0) {
    earlier.sa_sigaction(number, info, context);
  } else {
    earlier.sa_handler(number);
  }
}

void on_bus_error(int number, siginfo_t* info, void* context) {
  const int interrupted_errno = errno;
  // And not sent by a process, for which the codes of macOS are positive too.
  const bool is_fault = info->si_code > 0 && info->si_code != SI_USER && info->si_code != SI_QUEUE;
  if (!is_fault || !replace_with_zeros(info->si_addr)) pass_on(number, info, context, is_fault);
  errno = interrupted_errno;
}

struct Handler {
  Handler() {
    page_bytes = sysconf(_SC_PAGESIZE);
    struct sigaction own {};
    own.sa_sigaction = on_bus_error;
    own.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
    sigaction(SIGBUS, &own, &earlier);
  }
  Handler(const Handler&) = delete;
  Handler& operator=(const Handler&) = delete;
  // The library may be unloaded.
  ~Handler() {
    struct sigaction current {};
    sigaction(SIGBUS, nullptr, &current);
    if (current.sa_sigaction == on_bus_error) sigaction(SIGBUS, &earlier, nullptr);
  }
};

}  // namespace

std::unique_ptr<WatchedFile, EndWatch> watch_file(const std::string& path, int descriptor,
                                                  std::span<const std::byte> mapping) {
  static const Handler handler;
  std::unique_ptr<WatchedFile, EndWatch> file(&watched.take());
  file->descriptor = descriptor;
  file->stamp = stamp_of(descriptor);
  file->label = printable(path);
  file->faulted = false;
  file->bytes = mapping.size();
  file->begin = mapping.data();
  return file;
}

void EndWatch::operator()(WatchedFile* file) const {
  file->begin = nullptr;
  close(file->descriptor);
  static_cast<HandlerList<WatchedFile>::Node*>(file)->taken = false;
}

bool is_in_mapped_file(const void* address) { return file_at(address) != nullptr; }

void check_source(const void* address) {
  Sources sources;
  sources.add(address);
  sources.check();
}

void Sources::add(const void* address) {
  const WatchedFile* file = file_at(address);
  if (file != nullptr && std::ranges::count(files_, file) == 0) files_.at(count_++) = file;
}

void Sources::check() const {
  for (const WatchedFile* file : std::span(files_).first(count_)) {
    // A network's server no longer knows a file that another machine replaced, whose pages may still be here.
    const auto now = stamp_of(file->descriptor);
    if (now && now != file->stamp) {
      fail(Status::io_error, file->label,
           ": the file was overwritten or cut short while in use; open it again. To replace a file in use, "
           "write the new one beside it and rename that");
    }
    if (file->faulted)
      fail(Status::io_error, file->label, ": a part of the file can no longer be read; open it again");
  }
}

std::shared_ptr<const std::byte> map_for_pinning(std::span<const std::byte> range) {
  const WatchedFile* file = file_at(range.data());
  if (file == nullptr) return {range.data(), [](const std::byte* /*start*/) {}};
  const size_t offset = distance(file->begin, range.data());
  const size_t before = offset % page_bytes;
  const size_t bytes = before + range.size();
  void* memory =
      mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file->descriptor, static_cast<off_t>(offset - before));
  if (memory == MAP_FAILED) return {};
  return {static_cast<const std::byte*>(memory) + before,
          [memory, bytes](const std::byte* /*start*/) { munmap(memory, bytes); }};
}

}  // namespace gatefuse
