// What the registry and the blocks know of a whole model, for a loader that builds the model elsewhere.
#pragma once

#include <nanobind/nanobind.h>

#include "gguf/file.h"

namespace gatefuse::python {

// By the names in _native.pyi's ModelFacts. It refuses the architectures and the variants that the engine
// refuses, but not the sizes of heads that only the engine's attention cannot serve.
nanobind::dict model_facts(const gguf::File& file);

// Of those that the engine runs whole.
nanobind::list architecture_names();

}  // namespace gatefuse::python
