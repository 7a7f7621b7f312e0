#pragma once

#include "arguments.h"

namespace gatefuse::python {

// The operator of that name, with every argument at its default.
Operation operation_named(std::string_view name);
// The first array, or the one that leads, decides where the call runs, and where its results live.
void read_operation(Arguments& given, Operation& operation);

nb::list operation_names();
// For each field a tuple, which starts with its names in Python and in C.
nb::list describe_fields(std::string_view name);

}  // namespace gatefuse::python
