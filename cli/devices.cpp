// gatefuse devices
#include "backends/devices.h"

#include "subcommands.h"
#include "text.h"

namespace gatefuse::cli {
namespace {

void print_device(const DeviceInfo& device, bool is_default) {
  print_field(device.name, device.description + (is_default ? " (the default)" : ""));
  std::vector<std::string> facts;
  if (device.host_memory && device.threads > 0) facts.push_back(count_text(device.threads, "thread"));
  if (device.memory_bytes != 0) facts.push_back(bytes_text(device.memory_bytes) + " of memory");
  if (device.cache_bytes != 0 && !device.cache_is_assumed)
    facts.push_back(bytes_text(device.cache_bytes) + " of cache");
  if (!facts.empty()) print_field("", joined(facts));
  print_field("", "kernels: " + joined(device.kernel_sets));
  if (!device.kernel_set_reason.empty())
    print_field("", join_text("uses ", device.kernel_set, " (", device.kernel_set_reason, ")"));
}

int list_devices() {
  bool has_default = false;
  for (const auto& [backend, census] : survey_backends()) {
    if (census.devices == 0) print_field(backend, "not available: " + census.reason);
    for (int index = 0; index < census.devices; ++index) {
      const std::string name = join_text(backend, ":", index);
      try {
        const bool is_default = !has_default && index < census.devices - census.emulated;
        print_device(open_device(name)->info(), is_default);
        has_default |= is_default;
      } catch (const Error& error) {
        print_field(name, join_text("cannot be opened: ", error.what()));
      }
    }
    if (census.devices != 0 && !census.unusable.empty())
      print_field(backend, "not available: " + census.unusable);
  }
  return succeeded;
}

}  // namespace

Command devices_command() { return {"devices", "List the devices and their kernel sets", {}, list_devices}; }

}  // namespace gatefuse::cli
