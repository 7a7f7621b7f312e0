#include "backends/vulkan/vulkan_device.h"

#include "backends/vulkan/kernel_sets.h"
#include "backends/vulkan/operators.h"
#include "backends/vulkan/probes.h"
#include "device/shared_memory.h"
#include "device/streams.h"

namespace gatefuse::vulkan {
namespace {

// The streams for copies are one queue, and all others another, each in the order of the calls.
class VulkanDevice final : public Device, public MayShareMemory, public StreamControl {
 public:
  VulkanDevice(std::shared_ptr<Context> context, std::string name, const DeviceOptions& options)
      : context_(std::move(context)), hardware_(context_->connection.hardware) {
    info_.name = std::move(name);
    info_.description = hardware_.description;
    info_.host_memory = false;
    info_.fuses = info_.fuses_gates = true;
    info_.fuses_delta = hardware_.capabilities.most_threads >= largest_delta_head;
    info_.memory_bytes = hardware_.memory_bytes();
    info_.largest_allocation = hardware_.largest_allocation;
    info_.cache_bytes = size_t{64} << 20;
    info_.cache_is_assumed = true;
    list_kernel_sets(hardware_, info_);
    apply_options(info_, options);
    set_ = kernel_set_named(info_.kernel_set);
    const auto record = [&](std::span<const Launch> launches) { return record_launches(launches); };
    if (has_matrix_matmuls(set_)) probe_layouts(*this, capabilities_, record);
  }

  const DeviceInfo& info() const override { return info_; }
  bool shares_memory() const override {
    return hardware_.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  }

  Handle allocate(size_t bytes) override {
    if (bytes == 0) return {};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a device address
    return {reinterpret_cast<void*>(context_->memory.allocate(bytes)),
            [context = context_](void* memory) { context->memory.release(address_of(memory)); }};
  }

  Handle allocate_staging(size_t bytes) override {
    if (bytes == 0) return {};
    return {context_->memory.allocate_staging(bytes),
            [context = context_](void* memory) { context->memory.release_staging(memory); }};
  }

  void upload(void* device_memory, const void* host_memory, size_t bytes, void* /*stream*/) override {
    context_->memory.upload(address_of(device_memory), static_cast<const std::byte*>(host_memory), bytes);
  }

  void download(void* host_memory, const void* device_memory, size_t bytes, void* /*stream*/) override {
    context_->memory.download(static_cast<std::byte*>(host_memory), address_of(device_memory), bytes);
  }

  void queue_copies(Direction direction, std::span<const Copy> copies, void* stream) override {
    context_->memory.queue_copies(direction, copies, queue_of(stream));
  }

  Event mark(void* stream) override {
    return [last = mark_of(stream)] { last.queue->wait(last.ticket); };
  }

  Probe probe(void* stream) override {
    return [last = mark_of(stream)] { return last.queue->is_done(last.ticket); };
  }

  Handle create_copy_stream() override {
    if (context_->connection.copy_queue == VK_NULL_HANDLE) return {};
    return {&context_->copy_queue, [](void* /*queue*/) {}};
  }

  void queue_wait(void* stream, void* other) override {
    if (&queue_of(stream) != &queue_of(other)) queue_of(stream).follow(queue_of(other));
  }

  void synchronize(void* stream) override { queue_of(stream).wait_for_all(); }

  Replay record(std::span<const Operation> operations, const Execution& execution) override {
    return record_launches(launches_of(operations, execution));
  }

  std::vector<StageTime> profile(std::span<const Operation> operations, const Execution& execution) override {
    const uint32_t clock_bits = hardware_.queue_families[hardware_.queue_family].timestampValidBits;
    if (clock_bits == 0) return Device::profile(operations, execution);
    const Connection& connection = context_->connection;
    const std::vector<Launch> launches = launches_of(operations, execution);
    std::vector<uint64_t> ticks(launches.size() + 1);
    const Owned<VkQueryPool> clock =
        connection.create(connection.api.CreateQueryPool, connection.api.DestroyQueryPool,
                          {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                           .queryType = VK_QUERY_TYPE_TIMESTAMP,
                           .queryCount = static_cast<uint32_t>(ticks.size())},
                          "make a clock");
    const auto commands = std::make_shared<Commands>(connection, context_->pipelines, hardware_.queue_family);
    commands->record(launches, clock.get());
    context_->queue.submit(commands);
    context_->queue.wait_for_all();
    check(connection.api.GetQueryPoolResults(connection.device, clock.get(), 0, ticks.size(),
                                             ticks.size() * sizeof(uint64_t), ticks.data(), sizeof(uint64_t),
                                             VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
          "read the clock");
    std::vector<StageTime> stages;
    for (size_t i = 0; i < launches.size(); ++i) {
      const uint64_t elapsed = (ticks[i + 1] - ticks[i]) & (UINT64_MAX >> (64 - clock_bits));
      add_stage_time(stages, launches[i].stage,
                     static_cast<double>(elapsed) * hardware_.properties.limits.timestampPeriod * 1e-9);
    }
    return stages;
  }

  Limits measure_limits() override {
    return vulkan::measure_limits(*this, hardware_.capabilities, set_, [&](std::span<const Launch> launches) {
      return record_launches(launches);
    });
  }

  size_t free_memory() const override { return context_->memory.free_bytes(); }

 protected:
  Plan plan_checked(const Operation& operation) const override {
    Launcher planner(capabilities_, set_, {});
    const char* kernel = queue_any(planner, operation);
    return {planner.arena.bytes(), kernel};
  }

  void run_checked(const Operation& operation, const Execution& execution) override {
    const std::vector<Launch> launches = launches_of(operation, execution);
    const std::shared_ptr<Commands> commands = context_->queue.spare_commands();
    commands->record(launches);
    context_->queue.submit(commands);
  }

 private:
  // The context is declared first, so that it outlives the ticket.
  struct Mark {
    std::shared_ptr<Context> context;
    Queue* queue;
    Ticket ticket;
  };

  Queue& queue_of(const void* stream) const {
    return stream == &context_->copy_queue ? context_->copy_queue : context_->queue;
  }
  Mark mark_of(const void* stream) const {
    return {context_, &queue_of(stream), queue_of(stream).last_ticket()};
  }

  Replay record_launches(std::span<const Launch> launches) const {
    // The context is declared first, so that it outlives the commands.
    struct Recording {
      std::shared_ptr<Context> context;
      std::shared_ptr<Commands> commands;
    };
    const Recording recording{context_, std::make_shared<Commands>(context_->connection, context_->pipelines,
                                                                   hardware_.queue_family)};
    recording.commands->record(launches);
    return [recording] { recording.context->queue.submit(recording.commands); };
  }

  static const char* queue_any(Launcher& launcher, const Operation& operation) {
    launcher.begin_stage(operation_name(operation));
    return std::visit([&](const auto& arguments) { return queue(launcher, arguments); }, operation);
  }

  std::vector<Launch> launches_of(const Operation& operation, const Execution& execution) const {
    // A stray address would cost the device. Only an engine knows where its own buffers lie.
    const auto inspect = [&](const Tensor& view) {
      const Extent span = extent(view);
      if (context_->connection.own_device &&
          context_->memory.find(address_of(view.data) + span.begin, span.end - span.begin) == nullptr) {
        fail(Status::invalid_argument, operation_name(operation), ": ", view, ": expected memory that ",
             info_.name, " allocated, got another address");
      }
    };
    Launcher launcher(capabilities_, set_, Arena(execution.workspace), inspect);
    launcher.codebooks = [&] { return context_->codebooks(); };
    launcher.counters = [&] { return context_->counters(); };
    queue_any(launcher, operation);
    if (const size_t bytes = launcher.arena.bytes(); bytes != 0)
      inspect(Tensor::dense(execution.workspace, Type::i8, {static_cast<int64_t>(bytes)}));
    return std::move(launcher.launches);
  }

  std::vector<Launch> launches_of(std::span<const Operation> operations, const Execution& execution) const {
    std::vector<Launch> all;
    for (const Operation& operation : operations) {
      admit(operation, execution, [&](const Operation& step, const Execution& own) {
        for (Launch& launch : launches_of(step, own)) all.push_back(std::move(launch));
      });
    }
    return all;
  }

  std::shared_ptr<Context> context_;
  const Hardware& hardware_;
  Capabilities capabilities_ = hardware_.capabilities;  // with what the probes have found
  DeviceInfo info_;
  KernelSet set_ = KernelSet::baseline;
};

}  // namespace

VkDeviceAddress Context::codebooks() { return uploaded(codebooks_, codebook_words()); }

VkDeviceAddress Context::counters() {
  static const std::vector<uint32_t> zeros(most_counters);
  return uploaded(counters_, zeros);
}

VkDeviceAddress Context::uploaded(VkDeviceAddress& kept, std::span<const uint32_t> words) {
  const std::lock_guard lock(upload_mutex_);
  if (kept != 0) return kept;
  const std::span<const std::byte> bytes = std::as_bytes(words);
  const VkDeviceAddress address = memory.allocate(bytes.size());
  try {
    memory.upload(address, bytes.data(), bytes.size());
  } catch (...) {
    memory.release(address);
    throw;
  }
  return kept = address;
}

std::unique_ptr<Device> make_device(std::shared_ptr<Context> context, std::string name,
                                    const DeviceOptions& options) {
  return std::make_unique<VulkanDevice>(std::move(context), std::move(name), options);
}

}  // namespace gatefuse::vulkan
