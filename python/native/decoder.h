#pragma once

#include "interpreter.h"

namespace gatefuse::python {

// Adds the class Decoder: a whole model, from token ids to logits or sampled tokens.
void define_decoder(nb::module_& module);

}  // namespace gatefuse::python
