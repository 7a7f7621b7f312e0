#include "backends/cpu/operators.h"

namespace gatefuse::cpu {

void execute(Context& /*context*/, const Sample& /*call*/) { fail(Status::unsupported, "cpu cannot sample"); }

}  // namespace gatefuse::cpu
