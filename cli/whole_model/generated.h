// A model of a real one's shapes and types, with random weights.
#pragma once

#include "gguf/writer.h"
#include "whole_model/model_shapes.h"

namespace gatefuse::cli {

// 0 layers are all of the shape's. With `drafts`, it has an MTP head if the real model does.
gguf::Writer generated_model(const ModelShape& shape, int64_t layers, bool drafts);

}  // namespace gatefuse::cli
