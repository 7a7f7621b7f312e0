#include "interpreter.h"

#include <chrono>
#include <thread>
#include <unordered_map>

#include "base/text.h"

namespace gatefuse::python {
namespace {

// At exit, Python before 3.14 ends a daemon thread that takes the GIL by unwinding it, which would abort the
// process.
[[noreturn]] void wait_for_exit() {
  while (true) std::this_thread::sleep_for(std::chrono::hours(1));
}

}  // namespace

void without_gil(const std::function<void()>& work) {
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    wait_for_exit();
  }
  if (error) std::rethrow_exception(error);
}

void with_gil(const std::function<void()>& work) {
  PyGILState_STATE state{};
  try {
    state = PyGILState_Ensure();
    work();
  } catch (const std::exception&) {
    PyGILState_Release(state);
    throw;
  } catch (...) {
    wait_for_exit();
  }
  PyGILState_Release(state);
}

nb::handle interned(const char* literal) {
  static auto& strings = *new std::unordered_map<const char*, PyObject*>;
  PyObject*& string = strings[literal];
  if (string == nullptr) string = PyUnicode_InternFromString(literal);
  if (string == nullptr) throw nb::python_error();
  return string;
}

nb::object attribute(nb::handle object, const char* literal) {
  return nb::getattr(object, interned(literal), nb::handle());
}

nb::str decoded(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it
  PyObject* string = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape");
  if (string == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(string);
}

std::string text_of(nb::handle object) {
  const nb::object bytes = nb::steal(PyUnicode_AsEncodedString(nb::str(object).ptr(), "utf-8", "replace"));
  if (!bytes.is_valid()) throw nb::python_error();
  return {PyBytes_AsString(bytes.ptr()), static_cast<size_t>(PyBytes_Size(bytes.ptr()))};
}

std::string shown(nb::handle object) {
  if (PyUnicode_Check(object.ptr())) return in_quotes(text_of(object));
  if (object.is_none() || PyLong_Check(object.ptr()) || PyFloat_Check(object.ptr())) {
    return printable(text_of(object), 40);
  }
  return text_of(nb::inst_name(object));
}

}  // namespace gatefuse::python
