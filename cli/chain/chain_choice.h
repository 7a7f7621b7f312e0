// The options of the headline benchmark, which the comparison with ggml shares.
#pragma once

#include "chain/chain.h"
#include "device_choice.h"

namespace gatefuse::cli {

struct ChainChoice {
  std::optional<std::string> path;
  std::string shape = shapes().front().name;
  DeviceChoice device;
  ArithmeticChoice arithmetic;
  std::vector<int64_t> tokens{1, 8, 64};
  std::vector<std::string> types;
  int64_t layers = 0;  // 0 chooses
  double skew = 0;
  double seconds = 0.3;
  int64_t samples = 12;
  bool json = false;

  std::vector<Option> options();
  // One for each chain that --types asks for. Without that option, the one entry is empty.
  std::vector<std::optional<Type>> formats() const;
  // The device's memory must hold `copies` of the weights. Warns if the cache could serve the chain.
  Chain open(const DeviceInfo& info, std::optional<Type> format, int copies = 1) const;
  void print(const Chain& chain, const DeviceInfo& info) const;
};

inline constexpr double max_tokens = 1 << 20;

}  // namespace gatefuse::cli
