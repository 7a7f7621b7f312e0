// Cuts a workspace into pieces. Planning runs the same code without memory, so the sizes cannot disagree.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/portable.h"
#include "base/tensor.h"

namespace gatefuse {

class Arena {
 public:
  static constexpr size_t alignment = 256;

  Arena() = default;  // only counts
  explicit Arena(void* workspace) : start_(round_up(reinterpret_cast<uintptr_t>(workspace), alignment)) {}

  template <class Value>
  Value* take(int64_t count) {
    const uintptr_t address = start_ + used_;
    used_ += round_up(static_cast<size_t>(count) * sizeof(Value), alignment);
    return reinterpret_cast<Value*>(address);  // NOLINT(performance-no-int-to-ptr): there may be no memory
  }

  Tensor take(Type type, std::initializer_list<int64_t> shape) {
    Tensor tensor = Tensor::dense(nullptr, type, shape);
    tensor.data = take<std::byte>(tensor.bytes());
    return tensor;
  }

  // Includes room to align a workspace that starts anywhere.
  size_t bytes() const { return used_ == 0 ? 0 : used_ + alignment; }

 private:
  uintptr_t start_ = 0;
  size_t used_ = 0;
};

}  // namespace gatefuse
