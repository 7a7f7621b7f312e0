#include "base/guarded_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/portable.h"

namespace gatefuse {

std::shared_ptr<std::byte> allocate_guarded(size_t bytes, GuardedEnd end) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t usable = round_up(bytes, page);
  const size_t mapped = usable + 2 * page;
  void* mapping = mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) fail(Status::out_of_memory, "cannot map ", bytes, " bytes of host memory");
  std::byte* first = static_cast<std::byte*>(mapping) + page;
  std::shared_ptr<std::byte> memory(end == GuardedEnd::front ? first : first + (usable - bytes),
                                    [mapping, mapped](std::byte*) { munmap(mapping, mapped); });
  if (usable != 0 && mprotect(first, usable, PROT_READ | PROT_WRITE) != 0) {
    fail(Status::out_of_memory, "cannot allocate ", bytes, " bytes of host memory");
  }
  return memory;
}

}  // namespace gatefuse
