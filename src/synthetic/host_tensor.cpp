#include "synthetic/host_tensor.h"

#include <cstring>
#include <new>

#include "base/pages.h"

namespace gatefuse {
namespace {

std::shared_ptr<void> zeroed_memory(size_t bytes) {
  constexpr size_t huge_page = size_t{2} << 20;
  if (bytes >= huge_page) {
    return {allocate_pages(bytes), [bytes](void* memory) { free_pages(memory, bytes); }};
  }
  static constexpr std::align_val_t alignment{256};
  return {std::memset(operator new(bytes, alignment), 0, bytes),
          [](void* memory) { operator delete(memory, alignment); }};
}

}  // namespace

HostTensor::HostTensor(Type type, std::span<const int64_t> shape)
    : view_(Tensor::dense(nullptr, type, shape)) {
  memory_ = zeroed_memory(bytes());
  view_.data = memory_.get();
}

HostTensor HostTensor::copy_of(const Tensor& source) {
  if (!source) return {};
  HostTensor copy(source.type, std::span(source.shape).first(source.rank));
  copy_rows(source, copy.view());
  return copy;
}

void copy_rows(const Tensor& from, const Tensor& to) {
  if (from.empty()) return;
  const int64_t rows = from.rows();
  const auto bytes = static_cast<size_t>(from.row_bytes());
  for (int64_t row = 0; row < rows; ++row) std::memcpy(to.row(row), from.row(row), bytes);
}

}  // namespace gatefuse
