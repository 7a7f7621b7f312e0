// The module gatefuse._native, which _native.pyi describes. The package's public names are all in Python.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "backends/devices.h"
#include "base/file_watch.h"
#include "base/text.h"
#include "call.h"
#include "engine.h"
#include "files.h"

namespace gatefuse::python {
namespace {

using Sizes = std::vector<int64_t>;

nb::handle unsupported_error;

void raise_in_python(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const Status status = error.status();
    PyObject* type = status == Status::invalid_argument || status == Status::bad_file ? PyExc_ValueError
                     : status == Status::unsupported   ? unsupported_error.ptr()
                     : status == Status::out_of_memory ? PyExc_MemoryError
                     : status == Status::io_error      ? PyExc_OSError
                                                       : PyExc_RuntimeError;
    PyErr_SetString(type, printable(error.what()).c_str());
  }
}

Place* gpu_named(nb::handle device) {
  Place& place = Place::named(text_of(device));
  return place.is_host() ? nullptr : &place;
}

View allocate(const Sizes& shape, std::string_view type, nb::handle device) {
  const ElementType* element = find_element(type);
  if (element == nullptr || shape.size() > max_rank)
    throw nb::value_error("no array has this type and shape");
  return View::allocate(*element, shape, gpu_named(device));
}

View copy_to(nb::handle array, nb::handle device) {
  const View from = borrow(array, {"to_device", "array"});
  Place* gpu = gpu_named(device);
  void* stream = current_stream(from);
  View copy;
  without_gil([&] {
    const bool is_upload = from.gpu == nullptr && gpu != nullptr;
    if (!is_upload) copy = View::allocate(*from.type, from.sizes(), nullptr);
    if (!is_upload) from.gpu != nullptr ? download(from, copy, stream) : copy_elements(from, copy);
    if (gpu != nullptr) copy = upload(is_upload ? from : copy, *gpu, nullptr);
  });
  check_source(from.data);
  return copy;
}

View strided(const View& whole, int64_t offset, const Sizes& shape, const Sizes& strides, bool read_only) {
  if (shape.empty() || shape.size() > max_rank || strides.size() != shape.size()) {
    fail(Status::invalid_argument, "shape: expected 1 to ", max_rank, " axes, got ", shape.size());
  }
  View view = whole;
  view.data += offset;
  view.rank = static_cast<int>(shape.size());
  view.shape = view.strides = {};
  std::copy(shape.begin(), shape.end(), view.shape.begin());
  std::copy(strides.begin(), strides.end(), view.strides.begin());
  view.read_only = read_only;
  return view;
}

nb::tuple leading(const std::array<int64_t, max_rank>& values, int count) {
  return nb::tuple(nb::cast(Sizes(values.begin(), values.begin() + count)));
}

void define_view(nb::module_& module) {
  nb::class_<View>(module, "View")
      .def(nb::init<const View&>())
      .def_prop_ro("shape", [](const View& view) { return leading(view.shape, view.rank); })
      .def_prop_ro("strides", [](const View& view) { return leading(view.strides, view.rank); })
      .def_prop_ro("dtype", [](const View& view) { return view.type->name; })
      .def_prop_ro("device", &View::place_name)
      .def_prop_ro("_address", [](const View& view) { return reinterpret_cast<uintptr_t>(view.data); })
      .def_prop_ro("_element_bytes", [](const View& view) { return view.type->element.bytes(); })
      .def_prop_ro("_is_dense", &View::is_dense)
      .def_ro("_read_only", &View::read_only)
      .def("_strided", &strided)
      .def("_lend", &lend)
      .def("__dlpack_device__", [](const View& view) {
        const Place& place = view.gpu != nullptr ? *view.gpu : Place::cpu();
        return nb::make_tuple(static_cast<int>(place.type()), place.index());
      });
  module.def("allocate", &allocate);
  module.def("copy_to", &copy_to, nb::arg().none(), nb::arg().none());
  module.def(
      "describe",
      [](nb::handle array, const char* operation, const char* argument) {
        const View view = borrow(array, {operation, argument});
        return nb::make_tuple(leading(view.shape, view.rank), view.type->name, view.place_name());
      },
      nb::arg().none(), nb::arg(), nb::arg());
}

void define_devices(nb::module_& module) {
  module.def("survey", [] {
    nb::list survey;
    for (const auto& [backend, census] : survey_backends())
      survey.append(nb::make_tuple(backend, census.devices));
    return survey;
  });
  module.def(
      "open_device", [](nb::handle device) { return Place::named(text_of(device)).name(); },
      nb::arg().none());
  module.def("set_threads", &Place::set_threads);
  module.def("forget_gpus", &Place::forget_gpus);
}

}  // namespace
}  // namespace gatefuse::python

NB_MODULE(_native, module) {
  using namespace gatefuse;
  using namespace gatefuse::python;
  nb::set_leak_warnings(false);  // a daemon thread may hold arrays at exit
  unsupported_error = PyErr_NewExceptionWithDoc(
      "gatefuse.UnsupportedError", "A valid request that this build or device cannot serve.",
      nb::make_tuple(nb::handle(PyExc_ValueError), nb::handle(PyExc_NotImplementedError)).ptr(), nullptr);
  module.attr("UnsupportedError") = unsupported_error;
  nb::register_exception_translator(raise_in_python);

  module.attr("VERSION") = GATEFUSE_VERSION;
  module.attr("HAS_CUDA") = GATEFUSE_HAS_CUDA != 0;
  module.attr("HAS_VULKAN") = GATEFUSE_HAS_VULKAN != 0;
  nb::list types;
  for (const TypeInfo& info : known_types()) {
    types.append(nb::make_tuple(info.name, static_cast<int>(info.type), info.block_values, info.block_bytes));
  }
  module.attr("TYPES") = types;

  define_view(module);
  define_devices(module);
  define_file(module);
  define_engine(module);
  module.attr("OPERATORS") = operation_names();
  module.def("describe_fields", &describe_fields);
  nb::class_<Call>(module, "Call")
      .def(nb::init<std::string_view, const nb::dict&>())
      .def_prop_ro("results", &Call::results)
      .def_prop_ro("result_place", &Call::result_place)
      .def_prop_ro("requires_gradient", &Call::requires_gradient)
      .def_prop_ro("written", &Call::written)
      .def("run", &Call::run);
}
