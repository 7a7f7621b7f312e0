// The rotary position encoding that a file describes.
#pragma once

#include "decoder/model.h"
#include "model/layer_reader.h"

namespace gatefuse::decoder {

struct RotationStyle {
  bool interleaved = false;
  bool whole_ramp = true;  // YaRN's ramp starts and ends on whole pairs
};

// What the keys say. The PyTorch loader takes this reading too.
struct RotationKeys {
  struct Yarn {
    int original_context;
    double beta_fast;
    double beta_slow;
    bool whole_ramp;
  };

  double base = 0;
  double factor = 1;  // by which positions are stretched: all pairs alike, unless by YaRN
  std::optional<Yarn> yarn;
  double magnitude = 1;  // of the cosines and the sines
};

// Both throw Status::unsupported for a kind of scaling that they do not know.
RotationKeys read_rotation_keys(const gguf::File& file, std::string_view architecture,
                                RotationStyle style = {});
Rotation read_rotation(const gguf::File& file, model::LayerReader& reader, std::string_view architecture,
                       RotationStyle style);

// [positions, 2, pairs]: the cosines and the sines.
std::vector<float> rotation_table(const Rotation& rotation, int64_t positions);

}  // namespace gatefuse::decoder
