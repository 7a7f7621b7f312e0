#pragma once

#include "interpreter.h"

namespace gatefuse::python {

// Adds the class Engine, which generates tokens for requests, with its options, its updates and `plan`.
void define_engine(nb::module_& module);

}  // namespace gatefuse::python
