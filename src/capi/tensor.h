#pragma once

#include "base/tensor.h"
#include "gatefuse/gatefuse.h"

namespace gatefuse::capi {

// Fills dense strides in. The operator's own check refuses whatever else is wrong.
Tensor from_c(const gf_tensor& given, const char* operation, const char* name);
gf_tensor to_c(const Tensor& tensor);

}  // namespace gatefuse::capi
