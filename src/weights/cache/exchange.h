// The memory through which a cached layer's step passes between the GPU and the host.
#pragma once

#include "device/relay.h"
#include "weights/cache/host_experts.h"
#include "weights/cache/layout.h"

namespace gatefuse::weights {

struct Exchange {
  // Without memory it only counts the bytes.
  Exchange(const Catalog& catalog, const CacheLayout& layout, int tokens, const DeviceInfo& gpu,
           void* device_memory = nullptr, void* staging_memory = nullptr);

  // On the device, with room for a step's tokens:
  int32_t* ids;
  float* weights;
  int32_t* places;
  float* sums = nullptr;  // unless the GPU reads the host's
  HostRows host;
  // It uses the same rows on the host.
  Relay relay;
  int relay_tokens;
  size_t relay_choices;

  size_t device_bytes;
  size_t staging_bytes;
};

}  // namespace gatefuse::weights
