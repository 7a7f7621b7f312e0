#include "view.h"

#include <algorithm>
#include <cstring>

namespace gatefuse::python {
namespace {

using dlpack::Code;

constexpr auto element_types = std::to_array<ElementType>({
    {"float32", {Code::floating, 32}, Type::f32},
    {"bfloat16", {Code::bfloat, 16}, Type::bf16},
    {"float16", {Code::floating, 16}, Type::f16},
    {"uint8", {Code::unsigned_integer, 8}, {}},
    {"int32", {Code::integer, 32}, Type::i32},
    {"int64", {Code::integer, 64}, Type::i64},
});

template <class Field, class Value>
const ElementType* find_by(Field field, const Value& value) {
  for (const ElementType& candidate : element_types) {
    if (candidate.*field == value) return &candidate;
  }
  return nullptr;
}

void copy_axis(const View& from, const View& to, int axis, const std::byte* source, std::byte* target) {
  const int64_t size = from.type->element.bytes();
  if (axis == from.rank) {
    std::memcpy(target, source, size);
  } else if (axis + 1 == from.rank && from.strides[axis] == size && to.strides[axis] == size) {
    std::memcpy(target, source, size * from.shape[axis]);
  } else {
    for (int64_t index = 0; index < from.shape[axis]; ++index) {
      copy_axis(from, to, axis + 1, source + index * from.strides[axis], target + index * to.strides[axis]);
    }
  }
}

}  // namespace

const ElementType* find_element(dlpack::Element element) { return find_by(&ElementType::element, element); }
const ElementType* find_element(std::string_view name) { return find_by(&ElementType::name, name); }
const ElementType* find_element(Type type) { return find_by(&ElementType::type, type); }

View View::allocate(const ElementType& type, std::span<const int64_t> shape, Place* gpu) {
  double values = 1;
  for (const int64_t size : shape) values *= static_cast<double>(std::max<int64_t>(size, 1));
  if (values > 0x1p56) fail(Status::out_of_memory, "cannot allocate an array of shape ", shape_text(shape));
  View view{nullptr, &type, static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), view.shape.begin());
  view.make_dense();
  view.gpu = gpu;
  const std::shared_ptr<Memory> memory =
      gpu != nullptr ? gpu->allocate(view.bytes()) : allocate_on_host(view.bytes());
  view.data = static_cast<std::byte*>(memory->handle.get());
  view.memory = memory.get();
  view.owner = memory;
  return view;
}

int64_t View::bytes() const {
  int64_t total = type->element.bytes();
  for (const int64_t size : sizes()) total *= size;
  return total;
}

void View::make_dense() {
  int64_t stride = type->element.bytes();
  for (int axis = rank - 1; axis >= 0; stride *= shape[axis--]) strides[axis] = stride;
}

bool View::is_dense() const {
  int64_t stride = type->element.bytes();
  for (int axis = rank - 1; axis >= 0; stride *= shape[axis--]) {
    if (shape[axis] > 1 && strides[axis] != stride) return false;
  }
  return true;
}

void copy_elements(const View& from, const View& to) {
  if (from.bytes() != 0) copy_axis(from, to, 0, from.data, to.data);
}

View upload(const View& host, Place& gpu, void* stream) {
  View copy = View::allocate(*host.type, host.sizes(), &gpu);
  if (host.bytes() == 0) return copy;
  if (host.is_dense()) {
    gpu.device()->upload(copy.data, host.data, host.bytes(), stream);
  } else {
    const View dense = View::allocate(*host.type, host.sizes(), nullptr);
    copy_elements(host, dense);
    gpu.device()->upload(copy.data, dense.data, dense.bytes(), stream);
  }
  return copy;
}

void download(const View& from, const View& host, void* stream) {
  if (from.bytes() == 0) return;
  if (from.is_dense() && host.is_dense()) {
    return from.gpu->device()->download(host.data, from.data, from.bytes(), stream);
  }
  Extent span{0, from.type->element.bytes()};
  for (int axis = 0; axis < from.rank; ++axis) {
    const int64_t reach = (from.shape[axis] - 1) * from.strides[axis];
    (reach < 0 ? span.begin : span.end) += reach;
  }
  const std::shared_ptr<Memory> copy = allocate_on_host(span.end - span.begin);
  from.gpu->device()->download(copy->handle.get(), from.data + span.begin, span.end - span.begin, stream);
  View copied{static_cast<std::byte*>(copy->handle.get()) - span.begin, from.type, from.rank, from.shape,
              from.strides};
  copy_elements(copied, host);
}

}  // namespace gatefuse::python
