// The rotary position encoding that a file describes.
#pragma once

#include "decoder/model.h"
#include "model/layer_reader.h"

namespace gatefuse::decoder {

struct RotationStyle {
  bool interleaved = false;
  bool whole_ramp = true;  // YaRN's ramp starts and ends on whole pairs
};

// Throws Status::unsupported for a kind of scaling that it does not know.
Rotation read_rotation(const gguf::File& file, model::LayerReader& reader, std::string_view architecture,
                       RotationStyle style);

// [positions, 2, pairs]: the cosines and the sines.
std::vector<float> rotation_table(const Rotation& rotation, int64_t positions);

// Of attention heads.
int head_size(const model::LayerReader& reader);

}  // namespace gatefuse::decoder
