#include "backends/reference/operators.h"

namespace gatefuse::reference {

void perform(const Sample& /*call*/) { fail(Status::unsupported, "reference cannot sample"); }

}  // namespace gatefuse::reference
