#include "capi/device.h"

#include "backends/devices.h"
#include "base/file_watch.h"
#include "capi/boundary.h"

namespace gatefuse::capi {
namespace {

struct DeviceNames {
  std::vector<std::string> names;
  std::vector<const char*> pointers;

  DeviceNames() {
    for (const auto& [backend, census] : survey_backends()) {
      for (int index = 0; index < census.devices; ++index) {
        names.push_back(census.devices == 1 ? backend : join_text(backend, ":", index));
      }
    }
    for (const std::string& name : names) pointers.push_back(name.c_str());
  }
};

DeviceOptions import_options(const gf_device_options* options) {
  const auto given =
      read_options(options, offsetof(gf_device_options, kernel_set) + sizeof(char*), "options");
  if (given.threads < 0) fail(Status::invalid_argument, "threads: expected 0 or more, got ", given.threads);
  return {given.threads,
          given.kernel_set != nullptr ? given.kernel_set : "",
          {given.run_in_parallel, given.user}};
}

void* required_handle(void* handle, const char* name) {
  if (handle == nullptr) fail(Status::invalid_argument, name, ": expected a Vulkan handle, got null");
  return handle;
}

// Checks a copy's arguments.
Device& copier(gf_device* device, const void* to, const void* from, size_t bytes) {
  if (bytes != 0 && (to == nullptr || from == nullptr)) {
    fail(Status::invalid_argument, to == nullptr ? "to" : "from", ": expected ", bytes, " bytes, got null");
  }
  return *required(device, "device").device;
}

}  // namespace

void* Resources::keep(Handle handle) {
  void* address = handle.get();
  const std::lock_guard lock(mutex_);
  if (address != nullptr) handles_.emplace(address, std::move(handle));
  return address;
}

void Resources::release(void* address, const char* name) {
  std::unique_lock lock(mutex_);
  const auto node = handles_.extract(address);
  lock.unlock();  // releasing may wait for the device
  if (address != nullptr && node.empty()) {
    fail(Status::invalid_argument, name,
         ": expected what this device made and still holds, got another address");
  }
}

}  // namespace gatefuse::capi

using namespace gatefuse;
using namespace gatefuse::capi;

gf_status gf_device_list(const char* const** names, size_t* count) {
  return guard([&] {
    static const DeviceNames present;
    required(names, "names") = present.pointers.data();
    required(count, "count") = present.pointers.size();
  });
}

gf_status gf_device_open(const char* name, const gf_device_options* options, gf_device** device) {
  return guard([&] {
    required(device, "device") = nullptr;
    const std::string_view given = name != nullptr ? name : "";
    *device = new gf_device{.device = open_device(given, import_options(options)),
                            .is_automatic = is_automatic(given)};
  });
}

gf_status gf_device_open_vulkan(const gf_vulkan_handles* handles, const gf_device_options* options,
                                gf_device** device) {
  return guard([&] {
    required(device, "device") = nullptr;
    const auto given = read_sized<gf_vulkan_handles>(handles, required(handles, "handles").size, "handles");
    if (given.features > (GF_VULKAN_DOT | GF_VULKAN_MATRIX))
      fail(Status::unsupported, "features: a bit is set that gatefuse ", gf_version(), " does not have");
    const vulkan::EngineHandles own{reinterpret_cast<vulkan::Loader>(given.get_instance_proc_addr),
                                    required_handle(given.instance, "instance"),
                                    required_handle(given.physical_device, "physical_device"),
                                    required_handle(given.device, "device"),
                                    required_handle(given.queue, "queue"),
                                    given.queue_family,
                                    (given.features & GF_VULKAN_DOT) != 0,
                                    (given.features & GF_VULKAN_MATRIX) != 0};
    *device = new gf_device{adopt_vulkan_device(own, import_options(options))};
  });
}

void gf_device_close(gf_device* device) { delete device; }

gf_status gf_device_describe(const gf_device* device, gf_device_info* info) {
  return guard([&] {
    const DeviceInfo& own = required(device, "device").device->info();
    const uint32_t size = required(info, "info").size;
    write_sized(info,
                {size, own.host_memory, own.name.c_str(), own.description.c_str(), own.kernel_set.c_str(),
                 own.threads, own.memory_bytes},
                size, "info");
  });
}

gf_status gf_memory_allocate(gf_device* device, size_t bytes, void** memory) {
  return guard([&] {
    required(memory, "memory") = nullptr;
    gf_device& owner = required(device, "device");
    if (bytes != 0) *memory = owner.memory.keep(owner.device->allocate(bytes));
  });
}

gf_status gf_memory_free(gf_device* device, void* memory) {
  return guard([&] { required(device, "device").memory.release(memory, "memory"); });
}

gf_status gf_memory_upload(gf_device* device, void* to, const void* from, size_t bytes, void* stream) {
  return guard([&] {
    copier(device, to, from, bytes).upload(to, from, bytes, stream);
    check_source(from);
  });
}

gf_status gf_memory_download(gf_device* device, void* to, const void* from, size_t bytes, void* stream) {
  return guard([&] { copier(device, to, from, bytes).download(to, from, bytes, stream); });
}

gf_status gf_stream_create(gf_device* device, void** stream) {
  return guard([&] {
    required(stream, "stream") = nullptr;
    gf_device& owner = required(device, "device");
    *stream = owner.streams.keep(owner.device->create_stream());
  });
}

gf_status gf_stream_destroy(gf_device* device, void* stream) {
  return guard([&] { required(device, "device").streams.release(stream, "stream"); });
}

gf_status gf_stream_synchronize(gf_device* device, void* stream) {
  return guard([&] { required(device, "device").device->synchronize(stream); });
}
