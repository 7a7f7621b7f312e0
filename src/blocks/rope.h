// The rotary position encoding (RoPE) that a file describes.
#pragma once

#include "blocks/block.h"

namespace gatefuse::blocks {

struct RopeStyle {
  bool interleaved = false;
  bool whole_ramp = true;   // YaRN's ramp starts and ends on whole pairs
  bool of_windows = false;  // the one that layers with a window have to themselves, which is never stretched
  bool magnifies = true;    // YaRN enlarges the cosines and the sines
  int head_size = 0;        // if the usual key does not give it
};

// What the keys say. The PyTorch loader takes this reading too.
struct RopeKeys {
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

// Any number of layers may share one.
struct Rope {
  state::RotationId angles;
  bool interleaved = false;
};

// Of attention. The layers with a window may have their own.
int head_size(const weights::Reader& reader, bool of_windows);

// Both throw Status::unsupported for a kind of scaling that they do not know.
RopeKeys read_rope_keys(const weights::Reader& reader, RopeStyle style = {});
Rope rope(Layer& whole, RopeStyle style = {});

}  // namespace gatefuse::blocks
