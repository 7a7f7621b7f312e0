// A model of a real one's shapes and types, with random weights.
#pragma once

#include "gguf/writer.h"

namespace gatefuse::cli {

inline constexpr const char* generated_shape = "qwen3-30b-a3b";

// 0 layers are all 48.
gguf::Writer generated_model(int64_t layers);

}  // namespace gatefuse::cli
