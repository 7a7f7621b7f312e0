#include "arguments.h"

#include <algorithm>
#include <climits>
#include <cmath>

namespace gatefuse::python {
namespace {

bool has_gaps_in_rows(const View& view) {
  const int last = view.rank - 1;
  return view.shape[last] > 1 && view.strides[last] != view.type->element.bytes() && view.bytes() != 0;
}

// The initializer of a static would hold a lock while Python may switch threads.
nb::handle imported(nb::handle& kept, const char* module, const char* name) {
  if (!kept.is_valid()) kept = nb::getattr(nb::module_::import_(module), name).release();
  return kept;
}

// Splits packed weights into their array and the number of their type.
std::pair<nb::object, nb::object> unpack(nb::handle object) {
  static nb::handle packed;
  if (object.type().is(imported(packed, "gatefuse._packed", "Packed")))
    return {attribute(object, "data"), attribute(object, "_number")};
  if (PyTuple_CheckExact(object.ptr()) && nb::len(object) == 2) {
    const auto pair = nb::borrow<nb::tuple>(object);
    return {pair[0], pair[1]};
  }
  return {nb::borrow(object), nb::none()};
}

void give_type(Tensor& tensor, const View& view, nb::handle number, const Subject& subject) {
  if (number.is_none()) {
    if (!view.type->type) subject.refuse("expected floats, ids or gatefuse.packed(data, type), got uint8");
    tensor.type = *view.type->type;
    return;
  }
  int32_t value = -1;
  const TypeInfo* info = nb::try_cast(number, value) ? find_type(static_cast<Type>(value)) : nullptr;
  if (info == nullptr) subject.refuse("expected the number of a GGUF type, got ", shown(number));
  tensor.type = info->type;
  if (view.type->type == info->type) return;
  if (view.type->type) subject.refuse("expected uint8 data for ", info->name, ", got ", view.type->name);
  int64_t& columns = tensor.shape[tensor.rank - 1];
  if (columns % info->block_bytes != 0 || columns > INT64_MAX / info->block_values) {
    subject.refuse("expected rows of whole ", info->name, " blocks of ", info->block_bytes, " bytes, got ",
                   columns, " bytes");
  }
  columns = columns / info->block_bytes * info->block_values;
}

}  // namespace

void Binding::point_to(const View& other) const {
  tensor->data = other.data;
  std::copy_n(other.strides.begin(), tensor->rank - 1, tensor->strides.begin());
}

nb::handle Arguments::find(const char* name) const {
  return PyDict_GetItem(given_.ptr(), interned(name).ptr());
}

Binding* Arguments::bind(const char* name, Tensor& tensor, Access access) {
  const nb::handle object = find(name);
  if (!object.is_valid() || object.is_none()) return nullptr;
  const auto [data, type_number] = unpack(object);
  if (!data.is_valid() || !type_number.is_valid()) subject(name).refuse("expected packed weights with data");
  Binding& binding = bindings_.emplace_back(Binding{name, &tensor, access, borrow(data, subject(name))});
  const View& view = binding.view;
  if (access != Access::read && view.read_only) {
    subject(name).refuse("expected an array that can be written, got a read-only one");
  }
  if (view.exchange != nullptr && attribute(data, "requires_grad").is(Py_True)) requires_gradient_ = true;
  tensor.rank = view.rank;
  tensor.shape = view.shape;
  give_type(tensor, view, type_number, subject(name));
  binding.point_to(view);
  return &binding;
}

void Arguments::array(const char* name, Tensor& tensor, Access access) {
  const Binding* binding = bind(name, tensor, access);
  if (binding == nullptr || !has_gaps_in_rows(binding->view)) return;
  const View& view = binding->view;
  subject(name).refuse("expected a contiguous last axis, with a stride of ", view.type->element.bytes(),
                       " bytes, got ", view.strides[view.rank - 1]);
}

void Arguments::table(const char* name, Tensor& tensor) {
  const Binding* binding = bind(name, tensor, Access::read);
  if (binding == nullptr) return;
  if (tensor.rank != 2) subject(name).refuse("expected shape [rows, pairs], got ", tensor);
  if (!has_gaps_in_rows(binding->view)) return;
  tensor.shape[tensor.rank++] = 1;
  binding->point_to(binding->view);
}

void Arguments::output(Tensor& tensor, Type type, std::span<const int64_t> shape) {
  const bool is_named = has("out_dtype");
  if (is_named) {
    static nb::handle name_of;
    const nb::object name = imported(name_of, "gatefuse._array", "dtype_name")(find("out_dtype"));
    const ElementType* named = find_element(text_of(name));
    if (named == nullptr || !named->type || !is_float(*named->type)) {
      subject("out_dtype").refuse("expected float32, float16 or bfloat16, got ", shown(name));
    }
    type = *named->type;
  }
  array("out", tensor, Access::write);
  if (!tensor) return result("out", tensor, type, shape);
  if (is_named && tensor.type != type) {
    subject("out").refuse("expected ", type, ", as out_dtype says, got ", tensor.type);
  }
}

void Arguments::result(const char* name, Tensor& tensor, Type type, std::span<const int64_t> shape) {
  // The sizes come from arguments that are yet to be checked. If one is wrong, its own error comes first.
  tensor = {nullptr, find_element(type) != nullptr ? type : Type::f32, static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), tensor.shape.begin());
  uint64_t stride = type_info(tensor.type).block_bytes;
  for (int axis = tensor.rank - 1; axis > 0; --axis) {
    tensor.strides[axis - 1] = static_cast<int64_t>(stride *= shape[axis]);
  }
  bindings_.push_back({name, &tensor, Access::write, {}, true});
}

void Arguments::lead_with(const Tensor& tensor) {
  const auto found = std::ranges::find(bindings_, &tensor, &Binding::tensor);
  if (found != bindings_.end()) std::iter_swap(bindings_.begin(), found);
}

void Arguments::option(const char* name, bool& value) const {
  const nb::handle object = find(name);
  if (!object.is_valid()) return;
  const bool is_flag = PyLong_Check(object.ptr()) || text_of(nb::inst_name(object)).starts_with("numpy.bool");
  if (!is_flag) subject(name).refuse("expected True or False, got ", shown(object));
  value = PyObject_IsTrue(object.ptr()) > 0;
}

void Arguments::option(const char* name, int64_t& value) const {
  const nb::handle object = find(name);
  if (!object.is_valid()) return;
  value = PyLong_AsLongLong(object.ptr());
  if (value != -1 || PyErr_Occurred() == nullptr) return;
  PyErr_Clear();
  subject(name).refuse("expected an integer of at most 64 bits, got ", shown(object));
}

void Arguments::option(const char* name, int& value) const {
  int64_t wide = value;
  option(name, wide);
  if (wide < INT_MIN || wide > INT_MAX) subject(name).refuse("expected an integer of 32 bits, got ", wide);
  value = static_cast<int>(wide);
}

float Arguments::number(const char* name, nb::handle object) const {
  const double value = PyFloat_AsDouble(object.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    subject(name).refuse("expected a number, got ", shown(object));
  }
  return static_cast<float>(value);
}

void Arguments::option(const char* name, float& value) const {
  if (const nb::handle object = find(name)) value = number(name, object);
}

void Arguments::option(const char* name, std::optional<float>& value) const {
  if (has(name)) value = number(name, find(name));
}

void Arguments::option(const char* name, Activation& value) const {
  const nb::handle object = find(name);
  if (!object.is_valid()) return;
  const nb::object kind = PyUnicode_Check(object.ptr()) ? nb::object() : attribute(object, "kind");
  value.kind =
      static_cast<ActivationKind>(position(name, kind.is_valid() ? kind : object, names_of(value.kind)));
  if (!kind.is_valid()) return;
  for (const auto& [constant, field] : {std::pair{"gate_cap", &value.gate_cap},
                                        {"up_cap", &value.up_cap},
                                        {"limit", &value.limit},
                                        {"alpha", &value.alpha}}) {
    const nb::object given = attribute(object, constant);
    if (given.is_valid()) *field = number(constant, given);
  }
}

int Arguments::position(const char* name, nb::handle object, std::span<const char* const> names) const {
  int index = 0;
  for (const char* candidate : names) {
    if (PyUnicode_Check(object.ptr()) && PyUnicode_CompareWithASCIIString(object.ptr(), candidate) == 0)
      return index;
    ++index;
  }
  std::string known;
  for (const char* candidate : names) known += join_text(known.empty() ? "'" : ", '", candidate, "'");
  subject(name).refuse("expected one of ", known, ", got ", shown(object));
}

}  // namespace gatefuse::python
