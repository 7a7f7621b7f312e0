// Checks the options, and fits the model and its cache to the memory.
#pragma once

#include "engine/options.h"
#include "models/model.h"

namespace gatefuse::engine {

// Who decides what a sequence holds.
enum class Keeper {
  caller,  // who may fill each to the context, and truncate it anywhere: so each has pages for all its tokens
  scheduler,  // which shares one pool out among them
};

// Allocates nothing. Throws Status::out_of_memory with the sizes, and with what would fit.
Setup plan_setup(const models::Model& model, const Device& device, const Options& options, Keeper keeper);

}  // namespace gatefuse::engine
