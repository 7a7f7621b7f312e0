// Looks up rows of the tables that are too large to leave their file, between the segments of a program.
#pragma once

#include "program/program.h"
#include "weights/catalog.h"

namespace gatefuse::weights {

class HostLookups {
 public:
  // For steps of up to `tokens` tokens.
  HostLookups(const Catalog& catalog, Device& device, void* stream, int tokens, int threads);

  // Waits for the device, which then waits for the host.
  void run(const program::Lookup& lookup);

 private:
  Device& device_;
  void* stream_;
  std::unique_ptr<Device> cpu_;  // unless the device itself can read the file
  Handle staging_;
};

}  // namespace gatefuse::weights
