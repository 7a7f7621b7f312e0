// An asynchronous copy without a branch, so that the assembler can place it among other work.
#pragma once

#include <cstdint>

namespace gatefuse::cuda {

// Otherwise like stream_16_async.
__device__ __forceinline__ void stream_16_async_if(bool condition, uint32_t to, const void* from) {
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %2, 0;\n"
      "@wanted cp.async.cg.shared.global.L2::128B [%0], [%1], 16;\n}" ::"r"(to),
      "l"(from), "r"(static_cast<uint32_t>(condition))
      : "memory");
}

}  // namespace gatefuse::cuda
