// A GPU that only plans.
#pragma once

#include <gtest/gtest.h>

#include "backends/devices.h"

namespace gatefuse {

struct DescribedDevice final : Device {
  DescribedDevice() { facts.host_memory = false; }
  const DeviceInfo& info() const override { return facts; }
  size_t free_memory() const override { return free; }
  Plan plan_checked(const Operation& /*operation*/) const override { return {workspace_bytes}; }
  void run_checked(const Operation& /*operation*/, const Execution& /*execution*/) override { FAIL(); }

  DeviceInfo facts = open_device("cpu")->info();
  size_t free = size_t{1} << 35;
  size_t workspace_bytes = 0;
};

}  // namespace gatefuse
