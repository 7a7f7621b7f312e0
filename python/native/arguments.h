// Reads a call's Python arguments into an operator's struct. What is absent keeps the struct's default.
#pragma once

#include "exchange.h"

namespace gatefuse::python {

enum class Access { read, write, update };

// A field of the operator's struct, with the array behind it.
struct Binding {
  const char* name;
  Tensor* tensor;
  Access access;
  View view;
  bool awaited = false;  // a result, whose array is still to come

  void point_to(const View& other) const;
};

class Arguments {
 public:
  Arguments(const char* operation, nb::dict given, std::vector<Binding>& bindings)
      : operation_(operation), given_(std::move(given)), bindings_(bindings) {}

  // An array, packed weights, or a pair of an array and a type's number. None leaves the tensor out.
  void array(const char* name, Tensor& tensor, Access access = Access::read);
  // A table whose last axis takes any stride.
  void table(const char* name, Tensor& tensor);
  // The array given as `out`, or else a result of `out_dtype` or of the type.
  void output(Tensor& tensor, Type type, std::span<const int64_t> shape);
  void output(Tensor& tensor, Type type, std::initializer_list<int64_t> shape) {
    output(tensor, type, std::span(shape.begin(), shape.size()));
  }
  void result(const char* name, Tensor& tensor, Type type, std::span<const int64_t> shape);
  void result(const char* name, Tensor& tensor, Type type, std::initializer_list<int64_t> shape) {
    result(name, tensor, type, std::span(shape.begin(), shape.size()));
  }
  // Puts the array behind this tensor first, if there is one.
  void lead_with(const Tensor& tensor);

  void option(const char* name, bool& value) const;
  void option(const char* name, int& value) const;
  void option(const char* name, int64_t& value) const;
  void option(const char* name, float& value) const;
  void option(const char* name, std::optional<float>& value) const;
  void option(const char* name, Activation& value) const;
  template <class Enumeration>
  requires std::is_enum_v<Enumeration>
  void option(const char* name, Enumeration& value) const {
    if (const nb::handle object = find(name))
      value = static_cast<Enumeration>(position(name, object, names_of(value)));
  }

  nb::handle find(const char* name) const;  // null if absent
  bool has(const char* name) const { return find(name).is_valid() && !find(name).is_none(); }
  Subject subject(const char* name) const { return {operation_, name}; }
  // Whether a library records a gradient for one of the arrays.
  bool requires_gradient() const { return requires_gradient_; }

 private:
  Binding* bind(const char* name, Tensor& tensor, Access access);
  float number(const char* name, nb::handle object) const;
  int position(const char* name, nb::handle object, std::span<const char* const> names) const;

  const char* operation_;
  nb::dict given_;
  std::vector<Binding>& bindings_;
  bool requires_gradient_ = false;
};

}  // namespace gatefuse::python
