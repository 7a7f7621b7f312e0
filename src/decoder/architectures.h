// The architectures that the decoder runs. Each family has one file in architectures/.
#pragma once

#include "decoder/layers.h"

namespace gatefuse::decoder {

Model read_gpt_oss(const gguf::File& file);
Model read_granitemoe(const gguf::File& file);
Model read_llama(const gguf::File& file);
Model read_qwen2moe(const gguf::File& file);
Model read_qwen3(const gguf::File& file);
Model read_qwen35(const gguf::File& file);
Model read_qwen35moe(const gguf::File& file);
Model read_qwen3moe(const gguf::File& file);

// Checked host views into the file. Throws Status::unsupported for an architecture, a variant or a type that
// this build lacks, and Status::bad_file for a file that contradicts itself.
Model read_model(const gguf::File& file);

}  // namespace gatefuse::decoder
