// Random weights in any format that has a decoder.
#pragma once

#include "synthetic/random.h"

namespace gatefuse::synthetic {

// Fills a host view. The decoded values have zero mean and the given standard deviation; codes and
// multipliers take their whole range, and scales vary from block to block.
void fill_weights(const Tensor& tensor, Random& random, float deviation);
HostTensor weights(Type type, std::initializer_list<int64_t> shape, Random& random, float deviation);

}  // namespace gatefuse::synthetic
