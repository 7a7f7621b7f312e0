// Whether a file can run as a whole model, and on which of this machine's devices.
#pragma once

#include "gguf/file.h"

namespace gatefuse::cli {

struct Prospects {
  struct OnDevice {
    std::string name;
    bool fits;
    std::string text;  // the placement, or why there is none
  };
  std::string problem;  // with the file itself; there are then no devices
  std::vector<OnDevice> devices;
};

// For one sequence of the default context. It loads no weights.
Prospects prospects_of(const gguf::File& file);

}  // namespace gatefuse::cli
