// For a GPU whose streams can do more than Device asks. The functions below serve any device.
#pragma once

#include "device/device.h"

namespace gatefuse {

// Tells whether all that was queued before it was made is done, and throws if the device failed.
using Probe = std::function<bool()>;

class StreamControl {
 public:
  virtual ~StreamControl() = default;

  // Its probes do not wait.
  virtual Probe probe(void* stream) = 0;
  // Its copies run beside the kernels of other streams. Null if there can be none.
  virtual Handle create_copy_stream() = 0;
  // Whether it reaches the staging memory of that device, and can wait for its streams.
  virtual bool can_follow(const Device& /*other*/) const { return false; }
  // Device::queue_wait for a stream of such a device.
  virtual void follow(void* /*stream*/, Device& /*other*/, void* /*other_stream*/) {}
};

inline StreamControl* stream_control_of(Device& device) { return dynamic_cast<StreamControl*>(&device); }

inline Probe probe_of(Device& device, void* stream) {
  if (StreamControl* control = stream_control_of(device)) return control->probe(stream);
  return [wait = device.mark(stream)] {
    wait();
    return true;
  };
}

inline Handle copy_stream_of(Device& device) {
  StreamControl* control = stream_control_of(device);
  return control != nullptr ? control->create_copy_stream() : nullptr;
}

}  // namespace gatefuse
