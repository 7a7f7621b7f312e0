// What gf_model and gf_engine share: their options, and their description.
#pragma once

#include "capi/device.h"
#include "engine/options.h"
#include "gatefuse/model.h"
#include "models/model.h"

namespace gatefuse::capi {

// Null gives the defaults.
engine::Options options_of(const gf_model_options* pointer, const gf_device& device);
void describe(const models::Model& model, const engine::Setup& setup, gf_model_info* info);

}  // namespace gatefuse::capi
