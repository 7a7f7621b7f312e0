#include "place.h"

#include <bit>
#include <new>

#include "backends/devices.h"
#include "interpreter.h"

namespace gatefuse::python {
namespace {

constexpr size_t most_spare_bytes = size_t{256} << 20;
constexpr std::align_val_t host_alignment{256};  // DLPack's

std::atomic<bool> has_gpu{false};
std::atomic<bool> lost_gpus{false};

// Never destroyed, since a daemon thread may still be in a call when the process exits.
std::map<std::string, Place*>& places() {
  static auto& all = *new std::map<std::string, Place*>;
  return all;
}

void refuse_after_fork(const std::string& name) {
  if (!lost_gpus) return;
  fail(Status::device_error, "device '", name,
       "': a GPU cannot be used after a fork of a process that used one; start processes with 'spawn'");
}

// Only Python knows where the package was installed from.
void refuse_left_out(const std::string& name) {
  const nb::object refusal =
      nb::module_::import_("gatefuse._devices").attr("left_out_refusal")(decoded(name));
  if (!refusal.is_none()) fail(Status::unsupported, text_of(refusal));
}

// Sizes that differ by a few percent share their spare memory.
size_t size_class(size_t bytes) {
  if (bytes > most_spare_bytes / 16) return bytes;
  const size_t step = std::max<size_t>(std::bit_floor(bytes) / 32, 256);
  return (std::max<size_t>(bytes, 1) + step - 1) / step * step;
}

}  // namespace

std::shared_ptr<Memory> allocate_on_host(size_t bytes) {
  auto memory = std::make_shared<Memory>();
  memory->handle = {operator new(bytes, host_alignment),
                    [](void* data) { operator delete(data, host_alignment); }};
  return memory;
}

Place& Place::named(const std::string& name) {
  const auto known = places().find(name);
  if (known != places().end()) return *known->second;
  if (!name.starts_with("cpu") && !name.starts_with("reference")) {
    refuse_after_fork(name);
    refuse_left_out(name);
  }
  std::shared_ptr<Device> device = open_device(name);
  Place*& place = places()[device->info().name];
  if (place == nullptr) place = new Place(std::move(device));
  return *(places()[name] = place);
}

Place& Place::cpu() {
  static Place& place = named("cpu");
  return place;
}

Place& Place::cuda(int index) {
  static Place* last = nullptr;  // every tensor of every call asks
  if (last == nullptr || last->index_ != index) last = &named(join_text("cuda:", index));
  return *last;
}

void Place::set_threads(int threads) { cpu().device_ = open_device("cpu", {threads}); }

void Place::forget_gpus() { lost_gpus = has_gpu.load(); }

Place::Place(std::shared_ptr<Device> device)
    : device_(std::move(device)),
      name_(device_->info().name),
      type_(device_->info().host_memory ? dlpack::DeviceType::cpu
            : name_.starts_with("cuda") ? dlpack::DeviceType::cuda
                                        : dlpack::DeviceType::vulkan) {
  if (const size_t colon = name_.find(':'); colon != std::string::npos) {
    index_ = std::stoi(name_.substr(colon + 1));
  }
  if (!is_host()) has_gpu = true;
}

std::shared_ptr<Device> Place::device() const {
  if (!is_host()) refuse_after_fork(name_);
  return device_;
}

std::shared_ptr<Memory> Place::allocate(size_t bytes) {
  refuse_after_fork(name_);
  bytes = size_class(bytes);
  return {new Memory{reuse(bytes)}, [this, bytes](Memory* memory) {
            if (lost_gpus) return;
            if (!memory->lent) keep(std::move(memory->handle), bytes);
            delete memory;
          }};
}

Handle Place::reuse(size_t bytes) {
  const std::lock_guard lock(spare_mutex_);
  if (auto node = spare_.extract(bytes)) {
    spare_bytes_ -= bytes;
    return std::move(node.mapped());
  }
  try {
    return device_->allocate(bytes);
  } catch (const Error& error) {
    if (error.status() != Status::out_of_memory || spare_.empty()) throw;
  }
  spare_.clear();
  spare_bytes_ = 0;
  return device_->allocate(bytes);
}

void Place::keep(Handle handle, size_t bytes) {
  if (bytes > most_spare_bytes) return;
  const std::lock_guard lock(spare_mutex_);
  while (spare_bytes_ + bytes > most_spare_bytes)
    spare_bytes_ -= spare_.extract(std::prev(spare_.end())).key();
  spare_.emplace(bytes, std::move(handle));
  spare_bytes_ += bytes;
}

}  // namespace gatefuse::python
