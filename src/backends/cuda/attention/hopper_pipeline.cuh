// The Hopper kernel's jobs, and the buffers through which their tiles pass.
//
// A job is one tile of queries of one head. Its tiles of keys are counted back from the last key that it
// sees, which in pages and in Q8_0 is rounded up to whole runs of 16 keys. What lies before key 0 lands as
// zeros.
#pragma once

#include "backends/cuda/attention/items.cuh"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/tensor_copy.cuh"

namespace gatefuse::cuda::attention {

struct KeyMaps {
  CUtensorMap tile;
  CUtensorMap sixteen;  // rows, for a tile that lies in several pages
};

struct HopperArguments {
  CUtensorMap q;
  KeyMaps k, v;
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
  int top;        // of the first tile of keys
  int key_tiles;  // at least 1, and 0 when there are no more jobs
  int key_head;
  Span present;  // the keys that some query of the sequence sees. Others may hold anything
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

  __device__ __forceinline__ void initialize(int writers, int readers) const {
    for (int i = 0; i < stages; ++i) {
      initialize_barrier(barriers + 16 * i, writers);
      initialize_barrier(barriers + 16 * i + 8, readers);
    }
  }

  __device__ __forceinline__ void release(bool arrives) {
    if (arrives) arrive(full() + 8);
    ++turn;
  }
};

#endif

template <int head_size, bool is_packed>
struct Pipeline {
  static constexpr int size = head_size;
  static constexpr bool packed = is_packed;  // the cache is Q8_0
  static constexpr int warpgroups = warpgroup_shape(size, packed).warpgroups;
  static constexpr int rows = warpgroup_shape(size, packed).rows();
  static constexpr int keys = warpgroup_shape(size, packed).keys;
  static constexpr int query_stages = warpgroup_shape(size, packed).query_stages;
  static constexpr int key_stages = size == 64 ? 4 : 2;
  static constexpr int fetching_warps = packed ? 2 : 1;  // for the keys, and as many for the values
  static constexpr int threads = 128 * (warpgroups + 1);
  static constexpr int computing_registers = warpgroups == 3 ? 160 : !packed ? 232 : size == 256 ? 224 : 216;
  static constexpr int fetching_registers = (warpgroups == 3 ? 512 : 504) - warpgroups * computing_registers;
  static constexpr int query_bytes = rows * size * 2;
  static constexpr int key_bytes = keys * size * 2;
  static constexpr int landings_bytes = packed ? 2 * keys * packed_stride(size) : 0;
  static constexpr int tiles_bytes = query_stages * query_bytes + 2 * key_stages * key_bytes + landings_bytes;
  static constexpr int barriers_bytes = 16 * (query_stages + 2 * key_stages + 1);
  static constexpr int shared_bytes = tiles_bytes + barriers_bytes + query_stages * sizeof(Job);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  Ring<query_stages, query_bytes> q;
  Ring<key_stages, key_bytes> k, v;
  uint32_t landings;  // for a tile of keys and one of values as they are stored
  uint32_t landed;    // a barrier for values that are not yet fit for use. A ticket follows it
  Job* jobs;          // each travels with its queries

  __device__ __forceinline__ explicit Pipeline(char* shared)
      : q{shared_address(shared), shared_address(shared) + tiles_bytes},
        k{q.buffers + query_stages * query_bytes, q.barriers + 16 * query_stages},
        v{k.buffers + key_stages * key_bytes, k.barriers + 16 * key_stages},
        landings(v.buffers + key_stages * key_bytes),
        landed(v.barriers + 16 * key_stages),
        jobs(reinterpret_cast<Job*>(shared + tiles_bytes + barriers_bytes)) {}

  __device__ __forceinline__ void initialize() const {
    q.initialize(1, 128 * warpgroups + 32 * fetching_warps);
    k.initialize(fetching_warps, 4 * warpgroups);
    v.initialize(fetching_warps, 4 * warpgroups);
    initialize_barrier(landed, 1);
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
    const int top = packed || sequences.table.data != nullptr ? round_up(end, 16) : end;
    const int key_tiles = divide_up(top - visible_keys(sequences, item, first_query).begin, keys);
    return {batch,
            item.slot + batch,
            static_cast<int>(column % heads),
            item.first_token + first_query,
            present,
            sequences.causal ? item.keys - item.queries + first_query + 1 : item.keys,
            end,
            top,
            max(key_tiles, 1),
            static_cast<int>(column % heads / arguments.problem.group),
            {visible_keys(sequences, item, 0).begin, item.keys}};
  }

  // All warps that fetch keys call these two.
  __device__ __forceinline__ uint32_t next_ticket(const HopperArguments& arguments) const {
    constexpr int barrier = 1 + warpgroups;  // the ones before it pass the turn
    uint32_t& ticket = shared_object<uint32_t>(landed + 8);
    synchronize_some(barrier, 32 * fetching_warps);
    if (threadIdx.x == 0) ticket = gridDim.x + atomicAdd(arguments.counters, 1);
    synchronize_some(barrier, 32 * fetching_warps);
    return __shfl_sync(all_lanes, ticket, 0);
  }

  __device__ __forceinline__ void announce(const HopperArguments& arguments, const Job& job) {
    if (threadIdx.x == 0) {
      q.await_free();
      jobs[q.stage()] = job;
      arrive_and_expect(q.full(), job.key_tiles != 0 ? query_bytes : 0);
#pragma unroll
      for (int panel = 0; panel < size / 64; ++panel) {
        const int4 corner{64 * panel, job.first_token, job.head, job.batch};
        if (job.key_tiles != 0) copy_box(q.buffer() + panel * rows * 128, arguments.q, corner, q.full());
      }
    }
    __syncwarp();
    ++q.turn;
  }
#endif
};

}  // namespace gatefuse::cuda::attention
