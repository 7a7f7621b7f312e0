// The device memory that a setup needs.
#pragma once

#include "engine/options.h"
#include "models/model.h"

namespace gatefuse::engine {

// What a step of any shape needs on that device for its values and workspaces.
size_t scratch_bytes_of(const models::Model& model, const Device& device, const Setup& setup);

// Sets the bytes of state, of working memory and of the largest piece in each share.
void count_bytes(const models::Model& model, Setup& setup);

std::string size_text(size_t bytes);  // "1.25 GB"
std::string setup_text(const models::Model& model, const Device& main, const Setup& setup);

}  // namespace gatefuse::engine
