#include "exchange.h"

#include <unordered_map>

namespace gatefuse::python {
namespace {

using dlpack::Code;
using dlpack::DeviceType;

[[noreturn]] void refuse_element(nb::handle array, const Subject& subject) {
  const nb::object type = attribute(array, "dtype");
  subject.refuse("expected float32, float16, bfloat16, int32, int64 or packed bytes, got ",
                 type.is_valid() ? text_of(type) : "another type");
}

void check_rank(int64_t rank, const Subject& subject) {
  if (rank < 1 || rank > max_rank) subject.refuse("expected 1 to ", max_rank, " axes, got ", rank);
}

template <class Managed>
std::shared_ptr<const void> own(Managed* managed) {
  return std::shared_ptr<Managed>(managed, [](Managed* tensor) {
    if (tensor->release != nullptr) tensor->release(tensor);
  });
}

void describe(View& view, const dlpack::Tensor& tensor, nb::handle array, const Subject& subject) {
  view.type = find_element(tensor.element);
  if (view.type == nullptr) refuse_element(array, subject);
  check_rank(tensor.rank, subject);
  view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  view.rank = tensor.rank;
  std::copy_n(tensor.shape, view.rank, view.shape.begin());
  if (tensor.strides == nullptr) view.make_dense();
  for (int axis = 0; tensor.strides != nullptr && axis < view.rank; ++axis) {
    view.strides[axis] = tensor.strides[axis] * tensor.element.bytes();
  }
  if (tensor.data == nullptr && view.bytes() != 0) subject.refuse("expected an array with data, got none");
  if (tensor.device_type == DeviceType::cuda || tensor.device_type == DeviceType::cuda_managed) {
    view.gpu = &Place::cuda(tensor.device_index);
  } else if (tensor.device_type != DeviceType::cpu && tensor.device_type != DeviceType::cuda_host) {
    subject.refuse("expected an array on the CPU or on CUDA, got one on DLPack's device type ",
                   static_cast<int>(tensor.device_type));
  }
}

template <class Managed>
View from_dlpack(Managed* managed, nb::handle array, const Subject& subject) {
  View view{.owner = own(managed), .is_foreign = true};
  if constexpr (std::is_same_v<Managed, dlpack::Versioned>) {
    if (managed->version.major != 1) subject.refuse("expected DLPack 1, got ", managed->version.major);
    // What is written to a copy would be lost.
    view.read_only = (managed->flags & (dlpack::read_only_flag | dlpack::copied_flag)) != 0;
  }
  describe(view, managed->tensor, array, subject);
  return view;
}

View from_exchange(const dlpack::Exchange& exchange, nb::handle array, const Subject& subject) {
  const auto release = [](PyObject* object) { Py_DECREF(object); };
  View view{.owner = std::shared_ptr<PyObject>(array.inc_ref().ptr(), release), .is_foreign = true};
  view.exchange = &exchange;
  dlpack::Tensor tensor{};
  if (exchange.peek(array.ptr(), &tensor) != 0) throw nb::python_error();
  describe(view, tensor, array, subject);
  return view;
}

const dlpack::Exchange* exchange_of(nb::handle array) {
  static auto& known = *new std::unordered_map<PyObject*, const dlpack::Exchange*>;
  const nb::handle type = array.type();
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  constexpr const char* name = "dlpack_exchange_api";
  const nb::object capsule = attribute(type, "__dlpack_c_exchange_api__");
  const dlpack::Exchange* exchange = nullptr;
  if (capsule.is_valid() && PyCapsule_IsValid(capsule.ptr(), name) != 0) {
    exchange = static_cast<const dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), name));
  }
  while (exchange != nullptr && exchange->version.major != 1) exchange = exchange->previous;
  if (exchange != nullptr && exchange->peek == nullptr) exchange = nullptr;
  return known[type.inc_ref().ptr()] = exchange;
}

dlpack::Element element_of(const Py_buffer& buffer) {
  std::string_view format = buffer.format != nullptr ? buffer.format : "B";
  if (format.find_first_of("@=<") == 0) format.remove_prefix(1);
  const Code code = format == "f" || format == "e"                    ? Code::floating
                    : format == "i" || format == "l" || format == "q" ? Code::integer
                    : format == "B"                                   ? Code::unsigned_integer
                                                                      : Code::other;
  return {code, static_cast<uint8_t>(8 * buffer.itemsize)};
}

// The buffer protocol is the quickest way into NumPy, and the only one that every version opens read-only.
std::optional<View> from_buffer(nb::handle array, const Subject& subject, const ElementType* type = nullptr) {
  struct Buffer {
    Py_buffer held{};
    ~Buffer() { PyBuffer_Release(&held); }
  };
  const auto owner = std::make_shared<Buffer>();
  const Py_buffer& buffer = owner->held;
  if (PyObject_GetBuffer(array.ptr(), &owner->held, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return {};
  }
  if (type == nullptr) type = find_element(element_of(buffer));
  if (type == nullptr) refuse_element(array, subject);
  check_rank(buffer.ndim, subject);
  View view{static_cast<std::byte*>(buffer.buf), type, buffer.ndim};
  std::copy_n(buffer.shape, view.rank, view.shape.begin());
  if (buffer.strides == nullptr) {
    view.make_dense();
  } else {
    std::copy_n(buffer.strides, view.rank, view.strides.begin());
  }
  view.read_only = buffer.readonly != 0;
  view.owner = owner;
  view.is_foreign = true;
  return view;
}

// NumPy exports the bfloat16 of ml_dtypes by neither protocol.
std::optional<View> from_numpy_bfloat(nb::handle array, const Subject& subject) {
  const nb::object type = attribute(array, "dtype");
  if (!type.is_valid() || text_of(type) != "bfloat16" || !attribute(array, "__array_struct__").is_valid())
    return {};
  return from_buffer(array.attr("view")("uint16"), subject, find_element(Type::bf16));
}

template <class Managed>
Managed* take(const nb::object& capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Managed::capsule) == 0) return nullptr;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::capsule));
  PyCapsule_SetName(capsule.ptr(), Managed::used_capsule);
  return managed;
}

// With no stream named, the library makes the data ready for the default one.
View from_capsule(nb::handle array, const Subject& subject) {
  const nb::object method = attribute(array, "__dlpack__");
  if (!method.is_valid()) subject.refuse("expected an array, got ", shown(array));
  nb::object capsule;
  try {
    capsule = method(nb::arg("max_version") = nb::make_tuple(1, 0));
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    capsule = method();
  }
  if (auto* managed = take<dlpack::Versioned>(capsule)) return from_dlpack(managed, array, subject);
  if (auto* managed = take<dlpack::Legacy>(capsule)) return from_dlpack(managed, array, subject);
  subject.refuse("expected a DLPack capsule from __dlpack__, got ", shown(capsule));
}

View borrow_foreign(nb::handle array, const Subject& subject) {
  if (const dlpack::Exchange* exchange = exchange_of(array)) return from_exchange(*exchange, array, subject);
  if (PyObject_CheckBuffer(array.ptr()) != 0) {
    if (auto view = from_buffer(array, subject)) return *std::move(view);
    if (auto view = from_numpy_bfloat(array, subject)) return *std::move(view);
  }
  return from_capsule(array, subject);
}

template <class Managed>
nb::object lend_as(const View& view) {
  struct Loan {
    View view;
    Managed managed{};
  };
  auto* loan = new Loan{view};
  View& kept = loan->view;
  for (int64_t& stride : kept.strides) stride /= kept.type->element.bytes();
  Managed& managed = loan->managed;
  const Place& place = view.gpu != nullptr ? *view.gpu : Place::cpu();
  managed.tensor = {kept.data,          place.type(),      place.index(),      kept.rank,
                    kept.type->element, kept.shape.data(), kept.strides.data()};
  managed.context = loan;
  managed.release = [](Managed* tensor) { delete static_cast<Loan*>(tensor->context); };
  if constexpr (std::is_same_v<Managed, dlpack::Versioned>) {
    managed.version = {1, 0};
    managed.flags = view.read_only ? dlpack::read_only_flag : 0;
  }
  PyObject* capsule = PyCapsule_New(&managed, Managed::capsule, [](PyObject* self) {
    if (PyCapsule_IsValid(self, Managed::capsule) == 0) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::capsule));
    unused->release(unused);
  });
  if (capsule != nullptr) return nb::steal(capsule);
  delete loan;
  throw nb::python_error();
}

}  // namespace

View borrow(nb::handle array, const Subject& subject) {
  if (nb::isinstance<View>(array)) return nb::cast<const View&>(array);
  try {
    return borrow_foreign(array, subject);
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
    const std::string reason = text_of(error.value());
    subject.refuse("expected an array that DLPack can share, got ", shown(array), " (",
                   reason.substr(0, reason.find('\n')), ")");
  }
}

nb::object lend(const View& view, bool versioned) {
  if (view.memory != nullptr) view.memory->lent = true;
  return versioned ? lend_as<dlpack::Versioned>(view) : lend_as<dlpack::Legacy>(view);
}

void* current_stream(const View& view) {
  void* stream = nullptr;
  if (view.exchange != nullptr && view.gpu != nullptr &&
      view.exchange->current_stream(view.gpu->type(), view.gpu->index(), &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

View allocate_beside(const View& view, size_t bytes) {
  auto size = static_cast<int64_t>(bytes);
  dlpack::Tensor wanted{nullptr, view.gpu->type(), view.gpu->index(), 1, {Code::unsigned_integer, 8}, &size};
  dlpack::Versioned* managed = nullptr;
  std::string reason;
  const auto report = [](void* text, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  if (view.exchange->allocate(&wanted, &managed, &reason, report) != 0 || managed == nullptr) {
    fail(Status::out_of_memory, "cannot allocate a workspace of ", bytes, " bytes: ", reason);
  }
  return {.data = static_cast<std::byte*>(managed->tensor.data) + managed->tensor.byte_offset,
          .owner = own(managed)};
}

}  // namespace gatefuse::python
