// Small copies to a device that are queued, so that the host goes on while the device is busy.
#pragma once

#include "device/device.h"

namespace gatefuse::program {

class Uploads {
 public:
  Uploads(Device& device, void* stream);

  // The values may change on return. No two of those between flushes may overlap on the device.
  template <class Values>
  void add(void* to, const Values& values) {
    add_bytes(static_cast<std::byte*>(to), std::as_bytes(std::span(values)));
  }
  void flush();

 private:
  // The host fills one half of the staging memory while the device may still read the other. A half holds the
  // masks of 256 sequences, so that the host does not wait for their step.
  static constexpr size_t half_bytes = size_t{8} << 20;

  void add_bytes(std::byte* to, std::span<const std::byte> bytes);
  void change_halves();

  Device& device_;
  void* stream_;
  Handle staging_;
  size_t half_ = 0;
  size_t used_ = 0;
  Event other_half_read_ = [] {};
  std::vector<Copy> copies_;
};

}  // namespace gatefuse::program
