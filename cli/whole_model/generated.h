// A model of a real one's shapes and types, with random weights.
#pragma once

#include "gguf/writer.h"
#include "whole_model/model_shapes.h"

namespace gatefuse::cli {

// 0 layers are all of the shape's.
gguf::Writer generated_model(const ModelShape& shape, int64_t layers);

}  // namespace gatefuse::cli
