#include "base/far_copy.h"

#include <algorithm>
#include <cstdint>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace gatefuse {

void copy_far(std::span<const float> from, float* to) {
  size_t done = 0;
#ifdef __SSE2__
  constexpr size_t line_values = 16;
  constexpr size_t page_values = 1024;  // the CPU's own prefetching stops at the end of each
  for (; done < from.size() && reinterpret_cast<uintptr_t>(to + done) % (line_values * sizeof(float)) != 0;
       ++done)
    to[done] = from[done];
  for (; done + line_values <= from.size(); done += line_values) {
    if (done + page_values < from.size()) __builtin_prefetch(&from[done + page_values], 0, 2);
    for (size_t i = done; i < done + line_values; i += 4) _mm_stream_ps(to + i, _mm_loadu_ps(&from[i]));
  }
  _mm_sfence();
#endif
  std::ranges::copy(from.subspan(done), to + done);
}

}  // namespace gatefuse
