// How the Hopper kernel's tiles reach shared memory.
//
// A job is one tile of queries of one head. Its tiles of keys are counted back from the last key that it
// sees. So nothing past a sequence's length is ever read, and what lies before key 0 lands as zeros.
#pragma once

#include "backends/cuda/attention/items.cuh"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/tensor_copy.cuh"

namespace gatefuse::cuda::attention {

struct HopperArguments {
  CUtensorMap q, k, v;
  Problem problem;
  const Item* list;
  int* counters;  // the jobs taken, and the items in the list
  // A column is a head of a batch. Jobs go by sections of columns whose keys fit in L2, then by item.
  int columns;
  int section_columns;
};

struct alignas(16) Job {
  int batch;
  int slot;
  int head;
  int first_token;  // of the tile
  int rows;
  int first_end;  // of the keys that the first row sees, even if that is below 0
  int end;        // of the keys that any row sees
  int key_tiles;  // at least 1, and 0 when there are no more jobs
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// One thread's place in a ring of buffers, each with a barrier for being full and one for being free.
template <int stages, int bytes>
struct Ring {
  uint32_t buffers;
  uint32_t barriers;
  uint32_t turn = 0;

  __device__ __forceinline__ int stage() const { return turn % stages; }
  __device__ __forceinline__ uint32_t buffer() const { return buffers + stage() * bytes; }
  __device__ __forceinline__ uint32_t full() const { return barriers + 16 * stage(); }
  __device__ __forceinline__ void await_full() const { await_phase(full(), turn / stages % 2); }
  __device__ __forceinline__ void await_free() const { await_phase(full() + 8, (turn / stages + 1) % 2); }

  __device__ __forceinline__ void initialize(int readers) const {
    for (int i = 0; i < stages; ++i) {
      initialize_barrier(barriers + 16 * i, 1);
      initialize_barrier(barriers + 16 * i + 8, readers);
    }
  }

  __device__ __forceinline__ void release(bool arrives) {
    if (arrives) arrive(full() + 8);
    ++turn;
  }

  template <int size>
  __device__ __forceinline__ void fill(const CUtensorMap& map, int token, int head, int batch) {
    arrive_and_expect(full(), bytes);
#pragma unroll
    for (int panel = 0; panel < size / 64; ++panel)
      copy_box(buffer() + panel * (bytes / (size / 64)), map, {64 * panel, token, head, batch}, full());
    ++turn;
  }
};

#endif

template <int head_size>
struct Pipeline {
  static constexpr int size = head_size;
  static constexpr int warpgroups = warpgroup_shape(size).warpgroups;
  static constexpr int rows = warpgroup_shape(size).rows();
  static constexpr int keys = warpgroup_shape(size).keys;
  static constexpr int query_stages = warpgroup_shape(size).query_stages;
  static constexpr int key_stages = size == 64 ? 4 : 2;
  static constexpr int threads = 128 * (warpgroups + 1);
  static constexpr int query_bytes = rows * size * 2;
  static constexpr int key_bytes = keys * size * 2;
  static constexpr int tiles_bytes = query_stages * query_bytes + 2 * key_stages * key_bytes;
  static constexpr int barriers_bytes = 16 * (query_stages + 2 * key_stages);
  static constexpr int shared_bytes = tiles_bytes + barriers_bytes + query_stages * sizeof(Job);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Ring<query_stages, query_bytes> q;
  Ring<key_stages, key_bytes> k, v;
  Job* jobs;  // each travels with its queries

  __device__ __forceinline__ explicit Pipeline(char* shared)
      : q{shared_address(shared), shared_address(shared) + tiles_bytes},
        k{q.buffers + query_stages * query_bytes, q.barriers + 16 * query_stages},
        v{k.buffers + key_stages * key_bytes, k.barriers + 16 * key_stages},
        jobs(reinterpret_cast<Job*>(shared + tiles_bytes + barriers_bytes)) {}

  __device__ __forceinline__ void initialize() const {
    q.initialize(128 * warpgroups + 1);
    k.initialize(4 * warpgroups);
    v.initialize(4 * warpgroups);
  }

  __device__ __forceinline__ Job await_job() const {
    q.await_full();
    return jobs[q.stage()];
  }

  __device__ __forceinline__ static Job job_at(const HopperArguments& arguments, uint32_t ticket,
                                               uint32_t items) {
    if (ticket >= items * arguments.columns) return {};
    // Sections go from the last to the first, so that the work ends with a whole one.
    const uint32_t from_end = items * arguments.columns - 1 - ticket;
    const uint32_t first_column = from_end / (items * arguments.section_columns) * arguments.section_columns;
    const uint32_t width = min(arguments.section_columns, arguments.columns - first_column);
    const uint32_t within = from_end - first_column * items;
    const uint32_t column = first_column + within % width;
    const Item item = listed_item(arguments.list, items - 1 - within / width);

    const Sequences& sequences = arguments.problem.sequences;
    const uint32_t heads = arguments.problem.kv_heads * arguments.problem.group;
    const int batch = column / heads;
    const int first_query = item.tile * rows;
    const int present = min(item.queries - first_query, rows);
    const int end = visible_keys(sequences, item, first_query + present - 1).end;
    const int key_tiles = divide_up(end - visible_keys(sequences, item, first_query).begin, keys);
    return {batch,
            item.slot + batch,
            static_cast<int>(column % heads),
            item.first_token + first_query,
            present,
            sequences.causal ? item.keys - item.queries + first_query + 1 : item.keys,
            end,
            max(key_tiles, 1)};
  }

  // One thread takes the jobs, and fetches their queries and keys.
  __device__ __forceinline__ void fetch_keys(const HopperArguments& arguments) {
    const uint32_t items = __ldcg(arguments.counters + 1);
    for (uint32_t ticket = blockIdx.x;; ticket = gridDim.x + atomicAdd(arguments.counters, 1)) {
      const Job job = job_at(arguments, ticket, items);
      const int kv_head = job.head / arguments.problem.group;
      const auto fetch = [&](int tile) {
        k.await_free();
        k.template fill<size>(arguments.k, job.end - (tile + 1) * keys, kv_head, job.slot);
      };
      // Whichever buffer comes free sooner is filled first.
      if (query_stages == 1 && job.key_tiles != 0) fetch(0);
      q.await_free();
      jobs[q.stage()] = job;
      if (job.key_tiles == 0) return arrive(q.full());
      q.template fill<size>(arguments.q, job.first_token, job.head, job.batch);
#pragma unroll 1
      for (int tile = query_stages == 1 ? 1 : 0; tile < job.key_tiles; ++tile) fetch(tile);
    }
  }

  // Another fetches the values, which are needed a step later.
  __device__ __forceinline__ void fetch_values(const HopperArguments& arguments) {
    for (Job job = await_job(); job.key_tiles != 0; job = await_job()) {
      q.release(true);
      const int kv_head = job.head / arguments.problem.group;
#pragma unroll 1
      for (int tile = 0; tile < job.key_tiles; ++tile) {
        v.await_free();
        v.template fill<size>(arguments.v, job.end - (tile + 1) * keys, kv_head, job.slot);
      }
    }
  }
#endif
};

}  // namespace gatefuse::cuda::attention
