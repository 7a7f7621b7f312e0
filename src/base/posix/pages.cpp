#include "base/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <memory>

#include "base/error.h"

namespace gatefuse {

void* allocate_pages(size_t bytes) {
  if (bytes == 0) return nullptr;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail(Status::out_of_memory, "cannot allocate ", bytes, " bytes of host memory");
  prefer_huge_pages(memory, bytes);
  return memory;
}

void* reserve_pages(size_t bytes) {
  if (bytes == 0) return nullptr;
  void* memory =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) fail(Status::out_of_memory, "cannot reserve ", bytes, " bytes of host memory");
#ifdef MADV_NOHUGEPAGE
  madvise(memory, bytes, MADV_NOHUGEPAGE);
#endif
  return memory;
}

void free_pages(void* memory, size_t bytes) {
  if (memory != nullptr) munmap(memory, bytes);
}

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (std::align(sysconf(_SC_PAGESIZE), 1, memory, bytes) != nullptr) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
}

}  // namespace gatefuse
