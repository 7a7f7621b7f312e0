#include "base/cpu_features.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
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
#ifdef __linux__
  constexpr int bf16_bit = 22;
  constexpr int tile_bit = 24;
  constexpr int request_permission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int tile_data = 18;               // XFEATURE_XTILEDATA
  const unsigned features = Leaf(7, 0).edx;
  return cpu_has_avx512_vnni() && has_bit(features, bf16_bit) && has_bit(features, tile_bit) &&
         syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
  return false;
#endif
}
#else
bool cpu_has_avx2() { return false; }
bool cpu_has_avx_vnni() { return false; }
bool cpu_has_avx512_vnni() { return false; }
bool cpu_grants_amx() { return false; }
#endif

bool cpu_has_neon_dot_products() {
#if defined(__aarch64__) && defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
  return true;  // as every Mac with such a CPU has
#else
  return false;
#endif
}

}  // namespace gatefuse
