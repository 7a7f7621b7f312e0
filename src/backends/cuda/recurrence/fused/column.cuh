// One place in each of some rows of floats.
#pragma once

#include "backends/cuda/ptx/dependency.cuh"

namespace gatefuse::cuda::delta {

// Nothing from row `count` on is touched. An access is three instructions, where the compiler would rather
// work out the whole address again behind a branch.
class Column {
 public:
  __device__ __forceinline__ Column(char* row, int64_t stride, int index, int count)
      : first_(unforeseen(row + index * sizeof(float))),
        stride_(unforeseen(static_cast<int>(stride))),
        count_(unforeseen(count)) {}

  template <class Value = float>
  __device__ __forceinline__ Value load(int row) const {
    const Value* address = at<Value>(row);
    return row < count_ ? __ldcg(address) : Value{};
  }

  template <class Value>
  __device__ __forceinline__ void store(int row, Value value) const {
    Value* address = at<Value>(row);
    if (row < count_) __stcg(address, value);
  }

 private:
  template <class Value>
  __device__ __forceinline__ Value* at(int row) const {
    Value* address;
    asm volatile("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(stride_), "l"(first_));
    return address;
  }

  char* first_;
  int stride_;
  int count_;
};

}  // namespace gatefuse::cuda::delta
