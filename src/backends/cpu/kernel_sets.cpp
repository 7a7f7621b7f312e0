#include "backends/cpu/kernel_sets.h"

#ifdef GATEFUSE_WITH_AVX2
#include <cpuid.h>
#endif

namespace gatefuse::cpu {

namespace portable {
extern const KernelSet kernel_set;
}

#ifdef GATEFUSE_WITH_AVX2
namespace avx2 {
extern const KernelSet kernel_set;
}

// The built-in test also asks whether the system saves the wide registers. Older compilers have none for
// F16C.
static bool runs_avx2() {
  __builtin_cpu_init();
  unsigned unused = 0;
  unsigned features = 0;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &unused, &unused, &features, &unused) != 0 && (features & bit_F16C) != 0;
}
#endif

std::vector<const KernelSet*> usable_kernel_sets() {
  std::vector<const KernelSet*> sets;
#ifdef GATEFUSE_WITH_AVX2
  if (runs_avx2()) sets.push_back(&avx2::kernel_set);
#endif
  sets.push_back(&portable::kernel_set);
  return sets;
}

}  // namespace gatefuse::cpu
