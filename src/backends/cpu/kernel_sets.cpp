#include "backends/cpu/kernel_sets.h"

#include <cstdlib>

#include "base/cpu_features.h"
#include "base/error.h"

namespace gatefuse::cpu {

// Each exists only in builds for its architecture.
namespace portable {
extern const KernelSet kernel_set;
}
namespace neon {
extern const KernelSet kernel_set;
}
namespace avx2 {
extern const KernelSet kernel_set;
}
namespace avx_vnni {
extern const MatmulUnit fast_unit;
}
namespace avx512 {
extern const KernelSet kernel_set;
namespace along_rows {
const Matmul* find_matmul(Type type, int64_t columns);
}
}  // namespace avx512
namespace amx {
extern const MatmulUnit bulk_unit;
}

namespace {

struct Level {
  KernelSet set;
  bool (*runs)();
};

// The fastest first.
std::vector<Level> all_levels() {
  std::vector<Level> levels;
#ifdef GATEFUSE_WITH_AVX512
  KernelSet wide = avx512::kernel_set;
  wide.few_tokens = avx512::along_rows::find_matmul;
  KernelSet tiles = wide;
  tiles.name = "amx";
  tiles.bulk = &amx::bulk_unit;
  levels.push_back({tiles, cpu_grants_amx});
  levels.push_back({wide, cpu_has_avx512_vnni});
#endif
#ifdef GATEFUSE_WITH_AVX_VNNI
  KernelSet dot_products = avx2::kernel_set;
  dot_products.name = "avx-vnni";
  dot_products.fast = &avx_vnni::fast_unit;
  levels.push_back({dot_products, cpu_has_avx_vnni});
#endif
#ifdef GATEFUSE_WITH_AVX2
  levels.push_back({avx2::kernel_set, cpu_has_avx2});
#endif
#ifdef GATEFUSE_WITH_NEON
  levels.push_back({neon::kernel_set, cpu_has_neon_dot_products});
#endif
  levels.push_back({portable::kernel_set, [] { return true; }});
  return levels;
}

}  // namespace

std::vector<KernelSet> usable_kernel_sets() {
  const char* setting = std::getenv("GATEFUSE_CPU_LEVEL");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view ceiling = setting != nullptr ? setting : "";
  bool allowed = ceiling.empty();
  std::vector<KernelSet> sets;
  std::string names;
  for (const Level& level : all_levels()) {
    allowed = allowed || ceiling == level.set.name;
    if (allowed && level.runs()) sets.push_back(level.set);
    names += join_text(names.empty() ? "" : ", ", level.set.name);
  }
  if (!allowed) {
    fail(Status::invalid_argument, "GATEFUSE_CPU_LEVEL: expected one of ", names, ", got '", ceiling, "'");
  }
  return sets;
}

}  // namespace gatefuse::cpu
