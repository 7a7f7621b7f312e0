// Finds the drafters that the options ask for, and fits the model to the memory with them.
#pragma once

#include "engine/options.h"
#include "models/model.h"

namespace gatefuse::engine {

struct Prepared {
  models::Model model;  // with its drafter, if it has one
  Setup setup;
};

// Allocates nothing. A head that was not asked for by name is left out if it cannot serve, and the setup's
// text says why.
Prepared prepare_with_drafts(const models::Model& model, const Device& device, const Options& options);

}  // namespace gatefuse::engine
