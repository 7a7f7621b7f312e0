#include "backends/reference/reference_backend.h"

namespace gatefuse::reference {

Backend backend() {
  return {"reference", [] { return Census{0, "this back end has no kernels yet"}; }, nullptr};
}

}  // namespace gatefuse::reference
