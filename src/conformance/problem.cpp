#include "conformance/problem.h"

#include <cstring>

namespace gatefuse::conformance {

void Problem::add(Tensor& argument, Array array) {
  argument = array.content.view();
  arguments_.push_back({&argument, arrays_.size()});
  arrays_.push_back(std::move(array));
}

void Problem::constant(Tensor& argument, HostTensor content) {
  add(argument, {.content = std::move(content), .layout = layout, .read = true});
}

void Problem::halves(Tensor& first, Tensor& second, HostTensor content, int axis) {
  constant(first, std::move(content));
  const int64_t half = first.shape[axis] / 2;
  second = first.slice(axis, half, half);
  first = first.slice(axis, 0, half);
  arguments_.back().axis = axis;
  arguments_.push_back({&second, arrays_.size() - 1, axis, half});
}

void Problem::input(Tensor& argument, HostTensor content) {
  add(argument, {.content = std::move(content), .layout = layout, .per_token = true, .read = true});
}

void Problem::output(Tensor& argument, Type type, std::initializer_list<int64_t> shape) {
  HostTensor poison(type, shape);
  std::memset(poison.data(), 0xFF, poison.bytes());  // NaN in every float type, and no valid id
  add(argument, {.content = std::move(poison), .layout = layout, .per_token = true, .written = true});
}

void Problem::in_place(Tensor& output, const Tensor& input) {
  const size_t array = array_of(input);
  arrays_[array].written = true;
  if (&output == &input) return;
  output = input;
  arguments_.push_back({&output, array});
}

void Problem::expect(const char* name, const Tensor& output, Matrix expected, Tolerance tolerance) {
  expect([this, name, &output, expected = std::move(expected), tolerance](const Outputs& outputs) {
    return compare(name, result(outputs, output), expected, tolerance);
  });
}

size_t Problem::array_of(const Tensor& argument) const {
  for (const Argument& known : arguments_) {
    if (known.view == &argument) return known.array;
  }
  fail(Status::internal, "a case refers to an argument that it has not set up");
}

int64_t Problem::tokens() const {
  for (const Array& array : arrays_) {
    if (array.per_token) return array.content.view().shape[0];
  }
  return 0;
}

Operation Problem::bind(std::span<const Tensor> views) {
  // Arguments are known by their place in operation_, so it is changed, copied and put back.
  Operation bound = operation_;
  for (const Argument& argument : arguments_) {
    const Tensor& whole = views[argument.array];
    *argument.view = argument.axis < 0
                         ? whole
                         : whole.slice(argument.axis, argument.first, argument.view->shape[argument.axis]);
  }
  std::swap(bound, operation_);
  return bound;
}

Tensor Problem::result(const Outputs& outputs, const Tensor& output) const {
  return output ? outputs[array_of(output)].view() : Tensor{};
}

Verdict Problem::judge(const Outputs& outputs) const {
  if (checks_.empty()) return failure("the case expects nothing");
  Verdict verdict;
  for (const auto& check : checks_) verdict.merge(check(outputs));
  return verdict;
}

}  // namespace gatefuse::conformance
