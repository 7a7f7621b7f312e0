// CUDA's manners on the CPU's kernels: streams, pinning and the relay. Work runs as late as the order allows,
// or with `hurries_copies`, copies on a later stream run as early as it allows. So a missing wait shows.
#pragma once

#include <cstring>
#include <deque>
#include <thread>

#include "backends/devices.h"
#include "device/streams.h"
#include "weights/cache/relay_thread.h"

namespace gatefuse {

class RelayingDevice final : public Device, public StreamControl {
 public:
  RelayingDevice() {
    info_.host_memory = false;
    info_.relays = true;
  }
  const DeviceInfo& info() const override { return info_; }

  // All ones are NaN in each float type, and -1.
  Handle allocate(size_t bytes) override {
    count_allocation();
    allocated += bytes;
    Handle memory = Device::allocate(bytes);
    if (bytes != 0) std::memset(memory.get(), 0xFF, bytes);
    return memory;
  }
  Handle allocate_staging(size_t bytes) override {
    count_allocation();
    return Device::allocate(bytes);
  }
  Handle pin(std::span<const std::byte> memory) override {
    if (pins_left-- <= 0) return {};
    ++pinned;
    return {const_cast<std::byte*>(memory.data()), [this](void* /*memory*/) { --pinned; }};
  }

  void upload(void* device_memory, const void* host_memory, size_t bytes, void* stream) override {
    synchronize(stream);
    Device::upload(device_memory, host_memory, bytes, stream);
  }
  void download(void* host_memory, const void* device_memory, size_t bytes, void* stream) override {
    synchronize(stream);
    Device::download(host_memory, device_memory, bytes, stream);
  }
  void queue_copies(Direction /*direction*/, std::span<const Copy> copies, void* stream) override {
    count_call();
    for (const Copy copy : copies)
      of(stream).work.emplace_back([copy] { std::memcpy(copy.to, copy.from, copy.bytes); });
    if (hurries_copies && stream == &streams_.back()) synchronize(stream);
  }
  Event mark(void* stream) override {
    return [&own = of(stream), end = of(stream).done + of(stream).work.size()] { own.run_until(end); };
  }
  void queue_wait(void* stream, void* other) override { of(stream).work.push_back(mark(other)); }
  Handle create_stream() override {
    return {&streams_.emplace_back(), [](void* /*stream*/) {}};
  }
  void synchronize(void* stream) override { of(stream).run_until(SIZE_MAX); }
  // Each look lets one piece of work run.
  Probe probe(void* stream) override {
    return [&own = of(stream), end = of(stream).done + of(stream).work.size()] {
      own.run_until(std::min(end, own.done + 1));
      return own.done >= end;
    };
  }
  Handle create_copy_stream() override { return create_stream(); }
  bool can_follow(const Device& other) const override {
    return dynamic_cast<const RelayingDevice*>(&other) != nullptr;
  }
  void follow(void* stream, Device& other, void* other_stream) override {
    of(stream).work.push_back(other.mark(other_stream));
  }

  bool hurries_copies = false;
  int pins_left = INT32_MAX;
  int allocations_left = INT32_MAX;
  int calls_left = INT32_MAX;      // until one that queues work fails
  int answers_left = INT32_MAX;    // until the device stops waiting for one
  int questions_left = INT32_MAX;  // until one has an id that does not exist
  size_t allocated = 0;
  int pinned = 0;
  int questions = 0;

 protected:
  Plan plan_checked(const Operation& operation) const override { return cpu_->plan(operation); }
  void run_checked(const Operation& operation, const Execution& execution) override {
    count_call();
    of(execution.stream).work.emplace_back([this, operation, execution] {
      const auto* layer = std::get_if<MoeLayer>(&operation);
      if (layer != nullptr && layer->cached.relay != nullptr) return run_relayed(*layer, execution);
      cpu_->run(operation, execution);
    });
  }

 private:
  struct Stream {
    std::deque<std::function<void()>> work;
    size_t done = 0;

    void run_until(size_t end) {
      for (; done < end && !work.empty(); ++done, work.pop_front()) work.front()();
    }
  };

  Stream& of(void* stream) { return stream != nullptr ? *static_cast<Stream*>(stream) : streams_.front(); }
  void count_allocation() {
    if (allocations_left-- == 0) fail(Status::out_of_memory, "full");
  }
  void count_call() {
    if (calls_left-- == 0) fail(Status::device_error, "lost");
  }

  static Relay::Signal await(uint64_t& word, uint32_t ticket) {
    while (Relay::Signal::of(weights::RelayThread::read(word)).ticket != ticket) std::this_thread::yield();
    return Relay::Signal::of(weights::RelayThread::read(word));
  }

  // The answer, unless it has given up.
  std::optional<Relay::Signal> ask(MoeLayer routing, const Execution& execution) {
    const Relay& relay = *routing.cached.relay;
    if (relay.notes->gave_up != 0) return {};
    ++questions;
    const int64_t tokens = routing.x.shape[0];
    routing.cached.only_routes = true;
    routing.chosen_ids = Tensor::dense(relay.ids, Type::i32, {tokens, routing.weights.routing.top_k});
    routing.chosen_weights = Tensor::dense(relay.weights, Type::f32, {tokens, routing.weights.routing.top_k});
    cpu_->run(routing, execution);
    if (questions_left-- == 0) relay.ids[0] = max_experts;
    std::memcpy(relay.x, routing.x.data, routing.x.bytes());
    const Relay::Signal question{++relay.notes->ticket, static_cast<uint16_t>(routing.index),
                                 static_cast<uint16_t>(tokens)};
    weights::RelayThread::signal(relay.signals->asked, question);
    if (answers_left-- != 0) return await(relay.signals->placed, question.ticket);
    relay.notes->gave_up = 1;
    weights::RelayThread::signal(relay.signals->gave_up, {1});
    return {};
  }

  void run_relayed(const MoeLayer& layer, const Execution& execution) {
    const Relay& relay = *layer.cached.relay;
    const Tensor& places = layer.cached.places;
    const std::optional<Relay::Signal> answer = ask(layer, execution);
    if (!answer) {
      std::memset(places.data, 0xFF, places.bytes());
      return cpu_->run(layer, execution);
    }
    std::memcpy(places.data, relay.places, places.bytes());
    for (const Copy& copy : std::span(relay.copies, answer->first))
      std::memcpy(copy.to, copy.from, copy.bytes);
    cpu_->run(layer, execution);
    if (answer->second == 0) return;
    await(relay.signals->computed, answer->ticket);
    cpu_->run(
        ResidualNorm{.x = layer.out,
                     .y = Tensor::dense(relay.sums, Type::f32, {layer.out.shape[0], layer.out.columns()})},
        {});
  }

  std::unique_ptr<Device> cpu_ = open_device("cpu", {1});
  DeviceInfo info_ = cpu_->info();
  std::deque<Stream> streams_{1};
};

}  // namespace gatefuse
