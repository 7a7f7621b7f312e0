// A dense tensor that owns its host memory.
#pragma once

#include <memory>

#include "base/tensor.h"

namespace gatefuse {

// Copies share their memory, and moves keep views valid. A default one is an argument that was left out.
class HostTensor {
 public:
  HostTensor() = default;
  // Zeroed, and aligned to at least 256 bytes.
  HostTensor(Type type, std::span<const int64_t> shape);
  HostTensor(Type type, std::initializer_list<int64_t> shape)
      : HostTensor(type, std::span(shape.begin(), shape.size())) {}

  // A dense copy of any view of host memory.
  static HostTensor copy_of(const Tensor& source);

  explicit operator bool() const { return static_cast<bool>(view_); }
  const Tensor& view() const { return view_; }
  size_t bytes() const { return view_ ? static_cast<size_t>(view_.bytes()) : 0; }
  template <class Value = std::byte>
  Value* data() const {
    return static_cast<Value*>(view_.data);
  }

 private:
  std::shared_ptr<void> memory_;
  Tensor view_;
};

// Between host views of one type and shape.
void copy_rows(const Tensor& from, const Tensor& to);

}  // namespace gatefuse
