#include "base/cpu_features.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace gatefuse {

#ifdef __x86_64__
namespace {

// All zero for a leaf that the CPU lacks.
struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool has_bit(unsigned word, int bit) { return ((word >> bit) & 1U) != 0; }

}  // namespace

// The built-in test also asks whether the system saves the wide registers. Older compilers have none for
// the features that are read from their leaves here.
bool cpu_has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (Leaf(1, 0).ecx & bit_F16C) != 0;
}

bool cpu_has_avx_vnni() { return cpu_has_avx2() && Leaf(7, 0).eax >= 1 && has_bit(Leaf(7, 1).eax, 4); }

bool cpu_has_avx512_vnni() {
  return cpu_has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}

bool cpu_grants_amx() {
  constexpr int bf16_bit = 22;
  constexpr int tile_bit = 24;
  const unsigned features = Leaf(7, 0).edx;
  return cpu_has_avx512_vnni() && has_bit(features, bf16_bit) && has_bit(features, tile_bit) &&
         system_grants_tiles();
}
#else
bool cpu_has_avx2() { return false; }
bool cpu_has_avx_vnni() { return false; }
bool cpu_has_avx512_vnni() { return false; }
bool cpu_grants_amx() { return false; }
#endif

}  // namespace gatefuse
