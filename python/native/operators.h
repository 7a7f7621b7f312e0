#pragma once

#include "arguments.h"

namespace gatefuse::python {

// The operator of that name, with every argument at its default.
Operation operation_named(std::string_view name);
// The first array that it reads decides where the call runs, and where its results live.
void read_operation(Arguments& given, Operation& operation);

}  // namespace gatefuse::python
