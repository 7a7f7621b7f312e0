#include "backends/cuda/cuda_backend.h"

#include <algorithm>
#include <numeric>

#include "backends/cuda/adapter.h"
#include "backends/cuda/layers/launch.h"
#include "backends/cuda/moe/relay.h"
#include "backends/cuda/operators.h"
#include "backends/cuda/probes.h"
#include "base/host.h"
#include "device/streams.h"

namespace gatefuse::cuda {

namespace {

// What consumer GPUs from sm_86 on give a block.
constexpr size_t general_shared_bytes = size_t{99} * 1024;

// The GPUs made for data centres are sm_80, sm_90 and sm_10x. The others multiply bytes two to four times as
// fast as halves with f32 sums, and have twice the f32 units to scale those products with.
bool favours_bytes(const cudaDeviceProp& properties) {
  return properties.major == 8 ? properties.minor != 0 : properties.major > 10;
}

constexpr bool has_batches = CUDART_VERSION >= 13000;

// The copy engine pauses between the copies of separate calls, which costs pieces of an expert a fifth of the
// link. Gives whether it has queued them.
bool queue_as_batch([[maybe_unused]] std::span<const Copy> copies, [[maybe_unused]] cudaStream_t stream) {
#if CUDART_VERSION >= 13000
  constexpr size_t least_bytes = size_t{1} << 20;
  std::vector<void*> targets;
  std::vector<const void*> sources;
  std::vector<size_t> sizes;
  for (const auto& [to, from, bytes] : copies) {
    if (bytes == 0) continue;
    targets.push_back(to);
    sources.push_back(from);
    sizes.push_back(bytes);
  }
  if (stream == nullptr || sizes.size() < 2 || std::reduce(sizes.begin(), sizes.end()) < least_bytes)
    return false;
  cudaMemcpyAttributes attributes{};
  attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
  attributes.flags = cudaMemcpyFlagPreferOverlapWithCompute;
  size_t first = 0;
  check(cudaMemcpyBatchAsync(targets.data(), sources.data(), sizes.data(), sizes.size(), &attributes, &first,
                             1, stream),
        "copy");
  return true;
#else
  return false;
#endif
}

// The sets: "hopper" uses all that an sm_90 GPU has; "general" keeps to what every GPU from sm_80 on has,
// apart from dependent launch on those that have it; "int8" is the same with products of bytes; "token" and
// "stream" are the default with that matmul kernel wherever it can serve.
class CudaDevice final : public Device, public StreamControl {
 public:
  CudaDevice(int index, const DeviceOptions& options) : index_(index) {
    const CurrentGpu current(index);
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "query the device");
    const LoadedCode code = loaded_code();
    is_integrated_ = properties.integrated != 0;
    info_.name = join_text("cuda:", index);
    info_.description = join_text(properties.name, ", sm_", properties.major, properties.minor, ", ",
                                  properties.multiProcessorCount, " multiprocessors");
    info_.host_memory = false;
    info_.fuses = info_.fuses_gates = info_.fuses_delta = true;
    info_.relays = properties.unifiedAddressing != 0;
    info_.memory_bytes = properties.totalGlobalMem;
    info_.cache_bytes = properties.l2CacheSize;
    info_.kernel_sets = {"general", "int8", "token", "stream"};
    if (favours_bytes(properties)) info_.kernel_sets = {"int8", "general", "token", "stream"};
    if (code.warpgroups) info_.kernel_sets = {"hopper", "general", "int8", "token", "stream"};
    apply_options(info_, options);

    gpu_.byte_products =
        info_.kernel_set == "int8" || (info_.kernel_set != "general" && favours_bytes(properties));
    const bool is_general = info_.kernel_set == "general" || gpu_.byte_products;
    gpu_.multiprocessors = properties.multiProcessorCount;
    int kilohertz = 0;
    check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, index), "query the device");
    gpu_.bytes_a_nanosecond = 2e-6 * kilohertz * properties.memoryBusWidth / 8;
    gpu_.warpgroups = code.warpgroups && !is_general;
    info_.fuses_adapters = gpu_.warpgroups;
    gpu_.dependent_launch = code.dependent_launch;
    gpu_.shared_bytes = gpu_.warpgroups ? properties.sharedMemPerBlockOptin : general_shared_bytes;
    if (info_.kernel_set == "token") gpu_.preference = Preference::token;
    if (info_.kernel_set == "stream") gpu_.preference = Preference::stream;
  }

  const DeviceInfo& info() const override { return info_; }

  Handle allocate(size_t bytes) override {
    const CurrentGpu current(index_);
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), join_text("allocate ", bytes, " bytes").c_str());
    return {memory, [](void* pointer) { cudaFree(pointer); }};
  }

  Handle allocate_staging(size_t bytes) override {
    const CurrentGpu current(index_);
    void* memory = nullptr;
    check(cudaMallocHost(&memory, bytes), join_text("pin ", bytes, " bytes").c_str());
    return {memory, [](void* pointer) { cudaFreeHost(pointer); }};
  }

  Handle pin(std::span<const std::byte> memory) override {
    const CurrentGpu current(index_);
    auto* start = const_cast<std::byte*>(memory.data());
    if (cudaHostRegister(start, memory.size(), cudaHostRegisterMapped | cudaHostRegisterReadOnly) !=
        cudaSuccess) {
      cudaGetLastError();
      return {};
    }
    void* address = nullptr;
    if (cudaHostGetDevicePointer(&address, start, 0) == cudaSuccess)
      return {address, [start](void* /*address*/) { cudaHostUnregister(start); }};
    cudaHostUnregister(start);
    cudaGetLastError();
    return {};
  }

  void upload(void* device_memory, const void* host_memory, size_t bytes, void* stream) override {
    copy(device_memory, host_memory, bytes, cudaMemcpyHostToDevice, stream);
  }

  void download(void* host_memory, const void* device_memory, size_t bytes, void* stream) override {
    copy(host_memory, device_memory, bytes, cudaMemcpyDeviceToHost, stream);
  }

  void queue_copies(Direction direction, std::span<const Copy> copies, void* stream) override {
    const CurrentGpu current(index_);
    if (direction == Direction::upload && queue_as_batch(copies, static_cast<cudaStream_t>(stream))) return;
    for (const auto& [to, from, bytes] : copies)
      check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)), "copy");
  }

  void queue_gather(std::span<const Copy> copies, void* stream) override {
    if (has_batches || !info_.relays) return Device::queue_gather(copies, stream);
    const CurrentGpu current(index_);
    Launcher launcher(gpu_, {stream}, nullptr);
    launch_gather(launcher, copies);
  }

  Event mark(void* stream) override {
    return
        [event = queue_event(stream)] { check(cudaEventSynchronize(event.get()), "finish the queued work"); };
  }

  Probe probe(void* stream) override {
    return [event = queue_event(stream)] {
      const cudaError_t state = cudaEventQuery(event.get());
      if (state != cudaErrorNotReady) check(state, "finish the queued work");
      return state == cudaSuccess;
    };
  }

  void queue_wait(void* stream, void* other) override { follow(stream, *this, other); }

  // With one space of addresses, each GPU reaches all memory that was pinned through any.
  bool can_follow(const Device& other) const override {
    return dynamic_cast<const CudaDevice*>(&other) != nullptr && info_.relays && other.info().relays;
  }

  void follow(void* stream, Device& other, void* other_stream) override {
    const std::shared_ptr<CUevent_st> event = dynamic_cast<CudaDevice&>(other).queue_event(other_stream);
    const CurrentGpu current(index_);
    check(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), event.get(), 0), "queue a wait");
  }

  Handle create_copy_stream() override { return create_stream(); }

  Handle create_stream() override {
    const CurrentGpu current(index_);
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    return {stream, [](void* handle) { cudaStreamDestroy(static_cast<cudaStream_t>(handle)); }};
  }

  void synchronize(void* stream) override {
    const CurrentGpu current(index_);
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "finish the queued work");
  }

  Replay record(std::span<const Operation> operations, const Execution& execution) override {
    return capture(operations, execution, nullptr);
  }

  // The kernels note the times themselves, since events between them would keep them from overlapping.
  std::vector<StageTime> profile(std::span<const Operation> operations, const Execution& execution) override {
    Timeline timeline;
    Launcher counter(gpu_, &timeline);
    for (const Operation& operation : operations) {
      admit(operation, execution,
            [&](const Operation& step, const Execution& /*own*/) { queue_any(counter, step); });
    }
    std::vector<uint64_t> clocks(timeline.stages.size() + 1);
    const Handle memory = allocate(clocks.size() * sizeof(uint64_t));
    timeline = {static_cast<uint64_t*>(memory.get()), {}};
    const Handle stream = create_stream();
    synchronize(execution.stream);
    const Replay replay =
        capture(operations, {stream.get(), execution.workspace, execution.workspace_bytes}, &timeline);
    replay();
    download(clocks.data(), memory.get(), clocks.size() * sizeof(uint64_t), stream.get());
    std::vector<StageTime> stages;
    // The count was of a plan, which may have more launches. The last one only marks the end.
    for (size_t i = 0; i + 1 < timeline.stages.size(); ++i) {
      add_stage_time(stages, timeline.stages[i], static_cast<double>(clocks[i + 1] - clocks[i]) * 1e-9);
    }
    return stages;
  }

  size_t free_memory() const override {
    // CUDA counts the system's file cache as used, and a model that was just read fills it.
    if (is_integrated_) return std::min(host_available_bytes(), info_.memory_bytes);
    const CurrentGpu current(index_);
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "query the memory");
    return free;
  }

  Limits measure_limits() override {
    const CurrentGpu current(index_);
    return measure_gpu_limits(*this, gpu_);
  }

 protected:
  Plan plan_checked(const Operation& operation) const override {
    Launcher planner(gpu_);
    const char* kernel = queue_any(planner, operation);
    return {planner.arena().bytes(), kernel};
  }

  void run_checked(const Operation& operation, const Execution& execution) override {
    const CurrentGpu current(index_);
    Launcher launcher(gpu_, execution, nullptr);
    queue_any(launcher, operation);
  }

 private:
  static const char* queue_any(Launcher& launcher, const Operation& operation) {
    launcher.begin_stage(operation_name(operation));
    const char* kernel =
        std::visit([&](const auto& arguments) { return queue(launcher, arguments); }, operation);
    if (const auto* call = std::get_if<Linear>(&operation); call != nullptr && call->fusion.adapter)
      launch_adapter(launcher, *call, std::string_view(kernel) == "vector");
    return kernel;
  }

  std::shared_ptr<CUevent_st> queue_event(void* stream) const {
    const CurrentGpu current(index_);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    std::shared_ptr<CUevent_st> owner(event, cudaEventDestroy);
    check(cudaEventRecord(event, static_cast<cudaStream_t>(stream)), "queue an event");
    return owner;
  }

  void copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, void* stream) {
    const CurrentGpu current(index_);
    check(cudaMemcpyAsync(to, from, bytes, kind, static_cast<cudaStream_t>(stream)), "copy");
    synchronize(stream);
  }

  Replay capture(std::span<const Operation> operations, const Execution& execution, Timeline* timeline) {
    const CurrentGpu current(index_);
    auto* stream = static_cast<cudaStream_t>(execution.stream);
    for (const Operation& operation : operations) admit(operation, execution, [](auto&&...) {});
    const auto launches = layers::find_launches(gpu_, operations, *this, mails_, stream);
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "start recording");
    cudaGraph_t graph = nullptr;
    try {
      for (size_t index = 0; index < operations.size();) {
        if (const auto found = launches.find(index); found != launches.end()) {
          found->second.queue(gpu_, execution, timeline);
          index += found->second.operations();
          continue;
        }
        admit(operations[index++], execution, [&](const Operation& step, const Execution& own) {
          Launcher launcher(gpu_, own, timeline);
          queue_any(launcher, step);
        });
      }
      Launcher last(gpu_, execution, timeline);
      if (timeline != nullptr) launch_end_mark(last);
    } catch (...) {
      if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    check(cudaStreamEndCapture(stream, &graph), "finish recording");
    cudaGraphExec_t executable = nullptr;
    const cudaError_t error = cudaGraphInstantiateWithFlags(&executable, graph, 0);
    cudaGraphDestroy(graph);
    check(error, "instantiate a graph");
    const std::shared_ptr<CUgraphExec_st> owner(executable, cudaGraphExecDestroy);
    check(cudaGraphUpload(executable, stream), "upload a graph");
    return [launches, owner, stream, index = index_] {
      const CurrentGpu replaying(index);
      check(cudaGraphLaunch(owner.get(), stream), "replay a graph");
    };
  }

  int index_;
  bool is_integrated_ = false;  // its memory is the system's
  DeviceInfo info_;
  Gpu gpu_;
  layers::Mails mails_;
};

Census census() {
  const auto unusable = [](const std::string& reason) { return Census{0, reason, reason}; };
  int devices = 0;
  const cudaError_t error = cudaGetDeviceCount(&devices);
  if (error != cudaSuccess) {
    cudaGetLastError();
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0 || error == cudaErrorStubLibrary) return {0, "no NVIDIA driver is installed"};
    if (error == cudaErrorNoDevice) return {0, cudaGetErrorString(error)};
    if (error != cudaErrorInsufficientDriver) return unusable(cudaGetErrorString(error));
    return unusable(join_text("the NVIDIA driver is for CUDA ", driver / 1000, ".", driver / 10 % 100,
                              ", and this build needs ", CUDART_VERSION / 1000, "; update the driver"));
  }
  for (int index = 0; index < devices; ++index) {
    int major = 0;
    if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index) == cudaSuccess && major >= 8)
      return {devices, ""};
  }
  return unusable("no GPU has compute capability 8.0 or newer");
}

}  // namespace

Backend backend() {
  return {"cuda", census, [](int index, const DeviceOptions& options) -> std::unique_ptr<Device> {
            return std::make_unique<CudaDevice>(index, options);
          }};
}

}  // namespace gatefuse::cuda
