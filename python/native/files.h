#pragma once

#include "interpreter.h"

namespace gatefuse::python {

// Adds the class File: a GGUF file's metadata, tensors and MoE layers.
void define_file(nb::module_& module);

}  // namespace gatefuse::python
