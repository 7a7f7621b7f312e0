#include <algorithm>

#include "backends/cuda/moe/relay.h"
#include "backends/cuda/ptx/dependency.cuh"
#include "device/relay.h"

namespace gatefuse::cuda {

namespace {

constexpr int threads = 256;
// With 16 bytes for each thread, they keep more under way than the link's latency asks for.
constexpr int fetching_blocks = 64;

struct RelayArguments {
  Relay relay;
  int layer;
  int tokens;
  int quads;  // of x and of out
  int slots;
  const float4* x;
  float4* out;
  const int32_t* ids;
  const float* weights;
  int32_t* places;
};

__device__ __forceinline__ void signal_host(uint64_t* word, uint64_t value) {
  asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// Whether the host answered the ticket in time.
__device__ __forceinline__ bool await_host(const Relay& relay, const uint64_t* word, uint32_t ticket,
                                           Relay::Signal& answer) {
  const uint64_t start = nanoseconds();
  do {
    uint64_t value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    answer = Relay::Signal::of(value);
    if (answer.ticket == ticket) return true;
  } while (nanoseconds() < start + relay.patience_nanoseconds);
  relay.notes->gave_up = 1;
  signal_host(&relay.signals->gave_up, 1);
  answer = {};
  return false;
}

// One block.
__global__ __launch_bounds__(threads) void ask_kernel(const __grid_constant__ RelayArguments arguments,
                                                      uint64_t* clock) {
  const Relay& relay = arguments.relay;
  __shared__ bool is_answered;
  __shared__ int copies;
  touch_arguments(arguments);
  await_previous_kernel(clock);
  const uint32_t ticket = __ldcg(&relay.notes->ticket) + 1;
  const bool asks = __ldcg(&relay.notes->gave_up) == 0;
  if (threadIdx.x == threads - 1 && __ldcg(&relay.notes->copies) != 0)
    relay.signals->fetch_nanoseconds = __ldcg(&relay.notes->fetch_end) - __ldcg(&relay.notes->fetch_start);
  for (int slot = threadIdx.x; asks && slot < arguments.slots; slot += threads) {
    relay.ids[slot] = __ldcg(arguments.ids + slot);
    relay.weights[slot] = __ldcg(arguments.weights + slot);
  }
#pragma unroll 4
  for (int quad = threadIdx.x; asks && quad < arguments.quads; quad += threads)
    reinterpret_cast<float4*>(relay.x)[quad] = __ldcg(arguments.x + quad);
  __syncthreads();

  if (threadIdx.x == 0) {
    const Relay::Signal question{ticket, static_cast<uint16_t>(arguments.layer),
                                 static_cast<uint16_t>(arguments.tokens)};
    if (asks) signal_host(&relay.signals->asked, question.word());
    Relay::Signal answer;
    is_answered = asks && await_host(relay, &relay.signals->placed, ticket, answer);
    relay.notes->ticket = ticket;
    relay.notes->copies = copies = answer.first;
    relay.notes->computes = answer.second;
  }
  __syncthreads();

  // Each half of the block reads one list, so that both cross the link at once.
  constexpr int half = threads / 2;
  if (threadIdx.x < half) {
    for (int slot = threadIdx.x; slot < arguments.slots; slot += half)
      arguments.places[slot] = is_answered ? __ldcv(relay.places + slot) : -1;
  } else {
    const int words = copies * static_cast<int>(sizeof(Copy) / sizeof(uint64_t));
    for (int word = threadIdx.x - half; word < words; word += half) {
      reinterpret_cast<uint64_t*>(relay.noted_copies)[word] =
          __ldcv(reinterpret_cast<const uint64_t*>(relay.copies) + word);
    }
  }
}

// Warps read whole lines of the host's memory, wherever the copy starts.
template <class Unit>
__device__ __forceinline__ void copy_units(uint64_t to, uint64_t from, uint64_t bytes) {
  const auto count = static_cast<int64_t>(bytes / sizeof(Unit));
  const auto before = static_cast<int64_t>(from % 128 / sizeof(Unit));
  for (int64_t unit = int64_t{blockIdx.x * threads + threadIdx.x} - before; unit < count;
       unit += fetching_blocks * threads) {
    if (unit >= 0) reinterpret_cast<Unit*>(to)[unit] = __ldcv(reinterpret_cast<const Unit*>(from) + unit);
  }
}

__device__ __forceinline__ void copy_piece(uint64_t to, uint64_t from, uint64_t bytes) {
  if ((to | from | bytes) % sizeof(uint4) == 0) {
    copy_units<uint4>(to, from, bytes);
  } else {
    copy_units<uint8_t>(to, from, bytes);
  }
}

struct GatherArguments {
  static constexpr int most_copies = 160;  // that fit the 4 KB of a kernel's arguments
  Copy copies[most_copies];
  int count;
};

__global__ __launch_bounds__(threads) void gather_kernel(const __grid_constant__ GatherArguments arguments,
                                                         uint64_t* clock) {
  await_previous_kernel(clock);
  for (int index = 0; index < arguments.count; ++index) {
    const Copy& copy = arguments.copies[index];
    copy_piece(reinterpret_cast<uint64_t>(copy.to), reinterpret_cast<uint64_t>(copy.from), copy.bytes);
  }
}

__global__ __launch_bounds__(threads) void fetch_kernel(const __grid_constant__ RelayArguments arguments,
                                                        uint64_t* clock) {
  // Before it waits, the next kernel reads at most the shared expert's weights.
  release_next_kernel();
  touch_arguments(arguments);
  await_previous_kernel(clock);
  Relay::Notes* notes = arguments.relay.notes;
  const uint32_t copies = __ldcg(&notes->copies);
  if (copies == 0) return;
  if (blockIdx.x == 0 && threadIdx.x == 0) notes->fetch_start = nanoseconds();
  for (uint32_t index = 0; index < copies; ++index) {
    const auto* words = reinterpret_cast<const uint64_t*>(arguments.relay.noted_copies + index);
    const uint64_t to = __ldcg(words + offsetof(Copy, to) / sizeof(uint64_t));
    const uint64_t from = __ldcg(words + offsetof(Copy, from) / sizeof(uint64_t));
    const uint64_t bytes = __ldcg(words + offsetof(Copy, bytes) / sizeof(uint64_t));
    copy_piece(to, from, bytes);
  }
  __syncthreads();
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<unsigned long long*>(&notes->fetch_end), nanoseconds());
}

__global__ __launch_bounds__(threads) void collect_kernel(const __grid_constant__ RelayArguments arguments,
                                                          uint64_t* clock) {
  const Relay& relay = arguments.relay;
  touch_arguments(arguments);
  await_previous_kernel(clock);
  if (__ldcg(&relay.notes->computes) == 0) return;
  Relay::Signal answer;
  const bool is_late =
      threadIdx.x == 0 && !await_host(relay, &relay.signals->computed, __ldcg(&relay.notes->ticket), answer);
  if (__syncthreads_or(is_late) != 0) return;
  for (int quad = blockIdx.x * threads + threadIdx.x; quad < arguments.quads; quad += gridDim.x * threads) {
    const float4 theirs = __ldcv(reinterpret_cast<const float4*>(relay.sums) + quad);
    const float4 own = __ldcg(arguments.out + quad);
    arguments.out[quad] = {own.x + theirs.x, own.y + theirs.y, own.z + theirs.z, own.w + theirs.w};
  }
}

RelayArguments arguments_of(const MoeLayer& layer) {
  for (const Tensor* rows : {&layer.x, &layer.out}) {
    if (rows->type != Type::f32 || rows->columns() % 4 != 0 ||
        reinterpret_cast<uintptr_t>(rows->data) % 16 != 0 ||
        (rows->shape[0] > 1 && rows->strides[0] != rows->row_bytes()))
      fail(Status::internal, "cuda: a relay takes dense and aligned rows of F32, got ", *rows);
  }
  const auto tokens = static_cast<int>(layer.x.shape[0]);
  return {.relay = *layer.cached.relay,
          .layer = layer.index,
          .tokens = tokens,
          .quads = tokens * static_cast<int>(layer.x.columns() / 4),
          .slots = tokens * layer.weights.routing.top_k,
          .x = static_cast<const float4*>(layer.x.data),
          .out = static_cast<float4*>(layer.out.data),
          .places = static_cast<int32_t*>(layer.cached.places.data)};
}

}  // namespace

void launch_question(Launcher& launcher, const MoeLayer& layer, const Tensor& ids, const Tensor& weights) {
  if (layer.cached.relay == nullptr) return;
  RelayArguments arguments = arguments_of(layer);
  arguments.ids = static_cast<const int32_t*>(ids.data);
  arguments.weights = static_cast<const float*>(weights.data);
  launcher.begin_stage("ask the host");
  launcher.launch(ask_kernel, {blocks_of(1), threads}, arguments);
  launcher.begin_stage("fetch experts");
  launcher.launch(fetch_kernel, {blocks_of(fetching_blocks), threads}, arguments);
}

void launch_collection(Launcher& launcher, const MoeLayer& layer) {
  if (layer.cached.relay == nullptr || layer.arithmetic.batch_invariant) return;
  constexpr int most_blocks = 32;  // each of which polls the host
  const RelayArguments arguments = arguments_of(layer);
  launcher.begin_stage("await the CPU");
  launcher.launch(collect_kernel,
                  {blocks_of(std::min(divide_up(arguments.quads, threads), most_blocks)), threads},
                  arguments);
}

void launch_gather(Launcher& launcher, std::span<const Copy> copies) {
  for (GatherArguments arguments{}; !copies.empty(); copies = copies.subspan(arguments.count)) {
    arguments.count = static_cast<int>(std::min<size_t>(copies.size(), GatherArguments::most_copies));
    std::copy_n(copies.begin(), arguments.count, arguments.copies);
    launcher.launch(gather_kernel, {blocks_of(fetching_blocks), threads}, arguments);
  }
}

}  // namespace gatefuse::cuda
