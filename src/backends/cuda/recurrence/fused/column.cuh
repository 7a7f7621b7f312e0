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

  // These two are for what nothing reads again soon. L2 lets it go first, and keeps what was fetched ahead.
  __device__ __forceinline__ float4 load_once(int row) const {
    const float4* address = at<float4>(row);
    float4 value{};
    if (row < count_) {
      asm volatile(
          "{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
          "ld.global.cg.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], policy;\n}"
          : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
          : "l"(address));
    }
    return value;
  }

  __device__ __forceinline__ void store_once(int row, float4 value) const {
    float4* address = at<float4>(row);
    if (row < count_) __stcs(address, value);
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
