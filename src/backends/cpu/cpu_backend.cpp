#include "backends/cpu/cpu_backend.h"

namespace gatefuse::cpu {

Backend backend() {
  return {"cpu", [] { return Census{0, "this back end has no kernels yet"}; }, nullptr};
}

}  // namespace gatefuse::cpu
