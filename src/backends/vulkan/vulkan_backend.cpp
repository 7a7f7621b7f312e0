#include "backends/vulkan/vulkan_backend.h"

#include <algorithm>

#include "backends/vulkan/vulkan_device.h"

namespace gatefuse::vulkan {
namespace {

// An instance, and the contexts of its devices for as long as anything uses them.
class Driver {
 public:
  explicit Driver(PFN_vkGetInstanceProcAddr loader)
      : instance_(std::make_shared<Instance>(loader)), contexts_(instance_->devices.size()) {}

  Census census() const {
    const std::string& obstacles = instance_->obstacles;
    return {static_cast<int>(contexts_.size()), contexts_.empty() ? obstacles : "", obstacles,
            static_cast<int>(std::ranges::count_if(instance_->devices, &Hardware::is_software))};
  }

  std::unique_ptr<Device> open(int index, const DeviceOptions& options) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<Context> context = contexts_.at(index).lock();
    if (!context || context->queue.is_lost()) contexts_[index] = context = connect(instance_->devices[index]);
    return make_device(context, join_text("vulkan:", index), options);
  }

 private:
  std::shared_ptr<Context> connect(const Hardware& hardware) const {
    Connection connection{.api = instance_->api, .hardware = hardware, .own_instance = instance_};
    connection.own_device = hardware.create_device(connection.api);
    connection.device = connection.own_device.get();
    connection.api.GetDeviceQueue(connection.device, hardware.queue_family, 0, &connection.queue);
    if (hardware.has_timelines)
      connection.api.GetDeviceQueue(connection.device, hardware.copy_family, 0, &connection.copy_queue);
    return std::make_shared<Context>(std::move(connection));
  }

  std::shared_ptr<const Instance> instance_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Context>> contexts_;
};

struct System {
  Driver* driver = nullptr;  // never destroyed, since at exit its libraries may be gone already
  Census census;
};

// Starting Vulkan takes long, so it is done once.
const System& system() {
  static const System started = []() -> System {
    try {
      auto* driver = new Driver(system_loader());
      return {driver, driver->census()};
    } catch (const Error& error) {
      return {nullptr, {0, error.what()}};
    }
  }();
  return started;
}

}  // namespace

Backend backend() {
  return {"vulkan", [] { return system().census; },
          [](int index, const DeviceOptions& options) { return system().driver->open(index, options); }};
}

std::unique_ptr<Device> adopt_device(const EngineHandles& handles, const DeviceOptions& options) {
  const Api api(handles.loader != nullptr ? reinterpret_cast<PFN_vkGetInstanceProcAddr>(handles.loader)
                                          : system_loader(),
                static_cast<VkInstance>(handles.instance));
  Hardware hardware(api, static_cast<VkPhysicalDevice>(handles.physical_device));
  if (!hardware.obstacle.empty()) fail(Status::unsupported, hardware.description, " ", hardware.obstacle);
  if (handles.queue_family >= hardware.queue_families.size() ||
      (hardware.queue_families[handles.queue_family].queueFlags & VK_QUEUE_COMPUTE_BIT) == 0) {
    fail(Status::invalid_argument, "queue_family: expected one that can compute, got ", handles.queue_family);
  }
  hardware.queue_family = hardware.copy_family = handles.queue_family;
  if (!handles.dot && hardware.dot_obstacle.empty()) hardware.dot_obstacle = "the engine has not enabled it";
  hardware.capabilities.has_dots = hardware.capabilities.has_dots && handles.dot;
  if (!handles.matrix && hardware.matrix_obstacle.empty())
    hardware.matrix_obstacle = "the engine has not enabled it";
  Connection connection{api, std::move(hardware), static_cast<VkDevice>(handles.device),
                        static_cast<VkQueue>(handles.queue)};
  return make_device(std::make_shared<Context>(std::move(connection)), "vulkan", options);
}

Opener opener_through(Loader loader) {
  const auto driver = std::make_shared<Driver>(reinterpret_cast<PFN_vkGetInstanceProcAddr>(loader));
  if (const Census census = driver->census(); census.devices == 0) fail(Status::unsupported, census.reason);
  return [driver](const DeviceOptions& options) { return driver->open(0, options); };
}

}  // namespace gatefuse::vulkan
