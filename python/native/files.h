#pragma once

#include "gguf/file.h"
#include "interpreter.h"

namespace gatefuse::python {

// Adds the class File: a GGUF file's metadata, tensors and MoE layers.
void define_file(nb::module_& module);
const gguf::File& file_in(nb::handle file);  // lives as long as the object
std::shared_ptr<const gguf::File> file_with_data_in(nb::handle file);

}  // namespace gatefuse::python
