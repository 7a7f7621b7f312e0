#include "conformance/problem.h"

#include <cstring>

namespace gatefuse::conformance {

size_t Problem::array(Array array) {
  array.layout = layout;
  arrays_.push_back(std::move(array));
  return arrays_.size() - 1;
}

void Problem::view(Tensor& argument, size_t array, Cut cut) {
  arguments_.push_back({&argument, array, std::move(cut)});
  argument = arguments_.back().of(arrays_[array].content.view());
}

void Problem::add(Tensor& argument, Array whole) { view(argument, array(std::move(whole))); }

void Problem::constant(Tensor& argument, HostTensor content) {
  add(argument, {.content = std::move(content), .read = true});
}

void Problem::halves(Tensor& first, Tensor& second, HostTensor content, int axis) {
  const int64_t half = content.view().shape[axis] / 2;
  const size_t whole = array({.content = std::move(content), .read = true});
  view(first, whole, [=](const Tensor& both) { return both.slice(axis, 0, half); });
  view(second, whole, [=](const Tensor& both) { return both.slice(axis, half, half); });
}

void Problem::input(Tensor& argument, HostTensor content) {
  add(argument, {.content = std::move(content), .per_token = true, .read = true});
}

void Problem::input_parts(HostTensor content, int axis,
                          std::initializer_list<std::pair<Tensor*, int64_t>> parts) {
  const size_t whole = array({.content = std::move(content), .per_token = true, .read = true});
  int64_t first = 0;
  for (const auto& part : parts) {
    view(*part.first, whole, [=](const Tensor& all) { return all.slice(axis, first, part.second); });
    first += part.second;
  }
}

void Problem::output(Tensor& argument, Type type, std::initializer_list<int64_t> shape) {
  HostTensor poison(type, shape);
  std::memset(poison.data(), 0xFF, poison.bytes());  // NaN in every float type, and no valid id
  add(argument, {.content = std::move(poison), .per_token = true, .written = true});
}

void Problem::in_place(Tensor& output, const Tensor& input) {
  const Argument known = find(input);
  arrays_[known.array].written = true;
  if (&output != &input) view(output, known.array, known.cut);
}

void Problem::expect(const char* name, const Tensor& output, Matrix expected, Tolerance tolerance) {
  expect([this, name, &output, expected = std::move(expected), tolerance](const Outputs& outputs) {
    return compare(name, result(outputs, output), expected, tolerance);
  });
}

const Problem::Argument& Problem::find(const Tensor& argument) const {
  for (const Argument& known : arguments_) {
    if (known.view == &argument) return known;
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
  for (const Argument& argument : arguments_) *argument.view = argument.of(views[argument.array]);
  std::swap(bound, operation_);
  return bound;
}

Tensor Problem::result(const Outputs& outputs, const Tensor& output) const {
  if (!output) return {};
  const Argument& known = find(output);
  return known.of(outputs[known.array].view());
}

Verdict Problem::judge(const Outputs& outputs) const {
  if (checks_.empty()) return failure("the case expects nothing");
  Verdict verdict;
  for (const auto& check : checks_) verdict.merge(check(outputs));
  return verdict;
}

}  // namespace gatefuse::conformance
