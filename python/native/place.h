// The devices that the module has opened, and memory on them.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "device/device.h"
#include "dlpack.h"

namespace gatefuse::python {

class Place;

struct Memory {
  Handle handle;
  // Work on a stream of another library may use it, so it must not be handed out again without a wait.
  std::atomic<bool> lent{false};
};

std::shared_ptr<Memory> allocate_on_host(size_t bytes);

// A device is opened once, and lives as long as the process.
class Place {
 public:
  // These need the GIL.
  static Place& named(const std::string& name);
  static Place& cpu();
  static Place& cuda(int index);
  static void set_threads(int threads);
  // No driver survives a fork, so the child must not touch the GPUs that were open.
  static void forget_gpus();

  explicit Place(std::shared_ptr<Device> device);

  const std::string& name() const { return name_; }
  bool is_host() const { return type_ == dlpack::DeviceType::cpu; }
  dlpack::DeviceType type() const { return type_; }
  int index() const { return index_; }
  std::shared_ptr<Device> device() const;  // needs the GIL on the CPU

  // For a GPU. Unless the memory was lent, all work on it must be finished when it is released.
  std::shared_ptr<Memory> allocate(size_t bytes);

 private:
  Handle reuse(size_t bytes);
  void keep(Handle handle, size_t bytes);

  std::shared_ptr<Device> device_;
  std::string name_;
  dlpack::DeviceType type_;
  int index_ = 0;

  // A driver takes far longer to allocate than a kernel to run.
  std::mutex spare_mutex_;
  std::multimap<size_t, Handle> spare_;
  size_t spare_bytes_ = 0;
};

}  // namespace gatefuse::python
