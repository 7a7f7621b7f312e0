// The device memory that a setup needs.
#pragma once

#include "engine/options.h"
#include "models/model.h"

namespace gatefuse::engine {

// Sets the activations' and the workspace's bytes to what a step of any shape needs.
void plan_working_memory(const models::Model& model, const Device& device, Setup& setup);

// Sets the bytes of state and of working memory, and gives those of the largest allocation.
size_t count_bytes(const models::Model& model, Setup& setup);

std::string size_text(size_t bytes);  // "1.25 GB"
std::string setup_text(const models::Model& model, const Device& main, const Setup& setup);

}  // namespace gatefuse::engine
