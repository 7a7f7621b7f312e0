#pragma once

#include "gatefuse/gatefuse.h"
#include "ops/moe_layer.h"

namespace gatefuse::capi {

gf_moe_layer to_c(const MoeLayer& layer);

}  // namespace gatefuse::capi
