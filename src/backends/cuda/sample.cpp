#include "backends/cuda/operators.h"

namespace gatefuse::cuda {

const char* queue(Launcher& /*launcher*/, const Sample& /*call*/) {
  fail(Status::unsupported, "cuda cannot sample");
}

}  // namespace gatefuse::cuda
