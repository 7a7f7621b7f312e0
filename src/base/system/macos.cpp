// What is particular to macOS. posix/ has the rest.
#include <mach/mach.h>
#include <sys/mman.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/cpu_allowance.h"
#include "base/cpu_features.h"
#include "base/error.h"
#include "base/file_pages.h"
#include "base/host.h"
#include "base/shared_library.h"

namespace gatefuse {
namespace {

// 0 for a name that the system lacks. A value of four bytes fills the low half.
size_t number_of(const std::string& name) {
  uint64_t value = 0;
  size_t bytes = sizeof(value);
  return sysctlbyname(name.c_str(), &value, &bytes, nullptr, 0) == 0 ? value : 0;
}

std::string text_of(const std::string& name) {
  std::array<char, 256> text{};
  size_t bytes = text.size() - 1;
  return sysctlbyname(name.c_str(), text.data(), &bytes, nullptr, 0) == 0 ? text.data() : "";
}

}  // namespace

// An efficiency core takes several times as long for its range, and the whole team would wait for it.
int cpu_allowance() {
  size_t count = 0;
  for (size_t level = 0; level < number_of("hw.nperflevels"); ++level) {
    const std::string kind = join_text("hw.perflevel", level);
    if (text_of(kind + ".name") != "Efficiency") count += number_of(kind + ".logicalcpu");
  }
  return std::max(static_cast<int>(count != 0 ? count : number_of("hw.logicalcpu")), 1);
}

bool system_grants_tiles() { return false; }
bool cpu_has_neon_dot_products() { return number_of("hw.optional.arm.FEAT_DotProd") != 0; }

std::string host_processor_name() { return text_of("machdep.cpu.brand_string"); }

size_t host_memory_bytes(const std::string& /*root*/) { return number_of("hw.memsize"); }

size_t host_available_bytes() {
  static const host_t host = mach_host_self();
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t words = HOST_VM_INFO64_COUNT;
  if (host_statistics64(host, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &words) !=
      KERN_SUCCESS)
    return host_memory_bytes();
  // Pages that were read ahead count both as free and as those of files.
  const size_t spare =
      size_t{pages.free_count} + pages.external_page_count + pages.purgeable_count - pages.speculative_count;
  return std::min(spare * number_of("hw.pagesize"), host_memory_bytes());
}

size_t host_cache_bytes() {
  return std::max(number_of("hw.perflevel0.l2cachesize"), number_of("hw.l3cachesize"));
}

// Here this advice keeps the contents, and makes the pages the first to go.
void evict_file_pages(std::span<const std::byte> range) {
  if (!is_in_mapped_file(range.data())) return;
  const size_t before = reinterpret_cast<uintptr_t>(range.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<std::byte*>(range.data()) - before, before + range.size(), MADV_DONTNEED);
}

// The system does not search the folders of Homebrew and the Vulkan SDK. MoltenVK also serves without a
// loader.
void* find_vulkan_entry() {
  return find_library_symbol(
      {"libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib", "/usr/local/lib/libvulkan.1.dylib",
       "libMoltenVK.dylib", "/opt/homebrew/lib/libMoltenVK.dylib", "/usr/local/lib/libMoltenVK.dylib"},
      "vkGetInstanceProcAddr");
}

}  // namespace gatefuse
