// Borrows the arrays of other libraries and lends ours, without a copy. All of it needs the GIL.
#pragma once

#include "interpreter.h"
#include "view.h"

namespace gatefuse::python {

// The view keeps the array's memory alive.
View borrow(nb::handle array, const Subject& subject);
// A DLPack capsule.
nb::object lend(const View& view, bool versioned);

// The stream on which the view's library works now; null, the default one, if it does not say.
void* current_stream(const View& view);
// Memory from the view's library. It is safe to release while work on the current stream still uses it.
View allocate_beside(const View& view, size_t bytes);

}  // namespace gatefuse::python
