// What every file of the module needs from the interpreter.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <string>

#include "base/error.h"

namespace gatefuse::python {

namespace nb = nanobind;

// Runs the work with the GIL released.
void without_gil(const std::function<void()>& work);
// Within such work, takes the GIL back for a while.
void with_gil(const std::function<void()>& work);

// The string for a literal, which is made only once.
nb::handle interned(const char* literal);
// Null if the object has no such attribute.
nb::object attribute(nb::handle object, const char* literal);
// Bytes that are no UTF-8 become surrogates, as in file names.
nb::str decoded(std::string_view text);
std::string text_of(nb::handle object);  // str(object)
std::string shown(nb::handle object);    // a short string, or a number; otherwise the type's name

// The argument that a message is about.
struct Subject {
  const char* operation;
  const char* argument;

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(Status::invalid_argument, operation, ": ", argument, ": ", parts...);
  }
};

}  // namespace gatefuse::python
