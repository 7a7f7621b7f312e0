// Shares a model's layers out among several GPUs.
#pragma once

#include "engine/options.h"
#include "models/model.h"

namespace gatefuse::engine {

// `rooms` are for weights and state, in the order of the layers. The last GPU also has all that belongs to no
// layer. Each gets a run of whole layers, so that the fullest is as little full as can be. Null stands for
// none.
std::vector<std::shared_ptr<const Portion>> divide(const models::Model& model, const Setup& setup,
                                                   std::span<const size_t> rooms, size_t host_layers);

}  // namespace gatefuse::engine
