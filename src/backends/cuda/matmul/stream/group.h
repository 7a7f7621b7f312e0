// Several projections of one input in one launch of the stream kernel, each in its own format.
#pragma once

#include "backends/cuda/matmul/stream/arguments.h"

namespace gatefuse::cuda {

// The members' blocks have one shape, and their runs follow each other along the grid's second axis.
struct StreamGroup {
  static constexpr int most_members = 4;

  uint32_t first_runs[most_members];  // past the last run for an entry that is not in use
  Type formats[most_members];
  StreamArguments members[most_members];
};

using StreamGroupKernel = void (*)(StreamGroup, uint64_t*);
StreamGroupKernel stream_group_kernel();

}  // namespace gatefuse::cuda
