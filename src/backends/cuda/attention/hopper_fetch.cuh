// What the first warpgroup of the Hopper kernel does: it takes the jobs, and fetches their tiles.
#pragma once

#include "backends/cuda/attention/hopper_pipeline.cuh"
#include "backends/cuda/attention/packed_rows.cuh"
#include "backends/cuda/ptx/dependency.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace gatefuse::cuda::attention {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Of the 16 keys from `key` on. Those before key 0 have none.
__device__ __forceinline__ int entry_of(const PageTable& table, const Job& job, int key) {
  return key >= 0 || table.data == nullptr ? table.entry(job.slot, key) : 0;
}

// One warp fetches the keys or the values by bulk copies: of the whole tile if it lies in one page, and
// otherwise of 16 rows a lane.
template <class Tiles, bool values>
class BulkFetcher {
 public:
  __device__ __forceinline__ BulkFetcher(const HopperArguments& arguments, Tiles& tiles)
      : arguments_(arguments), tiles_(tiles) {}

  __device__ __forceinline__ void begin(const Job&) {}

  __device__ __forceinline__ void fetch(const Job& job, int tile) {
    const PageTable& table = arguments_.problem.sequences.table;
    const KeyMaps& maps = values ? arguments_.v : arguments_.k;
    auto& ring = values ? tiles_.v : tiles_.k;
    const int lane = threadIdx.x % 32;
    const int first = job.top - (tile + 1) * keys;
    const bool whole = table.data == nullptr || table.share_a_page(first, first + keys - 1);
    const bool copies = lane < (whole ? 1 : keys / 16);
    const int key = first + 16 * lane;
    const int entry = copies ? entry_of(table, job, key) : 0;
    // The scores of such keys are hidden, but their values could still bring in a NaN.
    const bool clears = values && (max(first, 0) < job.present.begin || first + keys > job.present.end);
    const uint32_t barrier = unforeseen(clears ? tiles_.landed : ring.full());
    // Little is left to do once the buffer is free.
    const CUtensorMap* map = unforeseen(whole ? &maps.tile : &maps.sixteen);
    const int token = unforeseen(key < 0 ? key : table.within_page(key));
    const int page = unforeseen(table.page_to_read(entry));
    const uint32_t target = unforeseen(ring.buffer() + 16 * lane * 128);
    ring.await_free();
    if (copies) {
      if (lane == 0) arrive_and_expect(barrier, Tiles::key_bytes);
#pragma unroll
      for (int panel = 0; panel < Tiles::size / 64; ++panel)
        copy_box(target + panel * keys * 128, *map, {64 * panel, token, job.key_head, page}, barrier);
    }
    __syncwarp();
    if (clears) {
      await_phase(barrier, landings_++ % 2);
      clear_absent(ring.buffer(), job.present.from(first));
      if (lane == 0) arrive(ring.full());
    }
    ++ring.turn;
  }

 private:
  static constexpr int keys = Tiles::keys;

  __device__ __forceinline__ static void clear_absent(uint32_t tile, Span present) {
#pragma unroll 1
    for (int row = threadIdx.x % 32; row < keys; row += 32) {
      if (present.holds(row)) continue;
#pragma unroll 1
      for (int piece = 0; piece < Tiles::size / 8; ++piece)
        write_shared_128(tile + (piece / 8 * keys + row) * 128 + (piece ^ row) % 8 * 16, {});
    }
    fence_for_wgmma();
    __syncwarp();
  }

  const HopperArguments& arguments_;
  Tiles& tiles_;
  uint32_t landings_ = 0;
};

// Two warps widen Q8_0 keys or values, half a tile each. As soon as 16 rows are widened, those of the next
// tile are sent for in their place.
template <class Tiles>
class PackedFetcher {
 public:
  __device__ __forceinline__ PackedFetcher(const Problem& problem, const Heads& source,
                                           decltype(Tiles::k)& ring, uint32_t landings)
      : table_(problem.sequences.table),
        source_(source),
        ring_(ring),
        landing_(landings + threadIdx.x / 32 * parts * Packed::bytes) {}

  __device__ __forceinline__ void begin(const Job& job) {
    const int entries = look_up(job, 0);
    next_entries_ = look_up(job, 1);
    const int pages = table_.page_to_read(entries);
#pragma unroll 1
    for (int part = 0; part < parts; ++part) land(job, 0, part, pages);
  }

  __device__ __forceinline__ void fetch(const Job& job, int tile) {
    const int pages = table_.page_to_read(next_entries_);
    next_entries_ = look_up(job, tile + 2);
    const uint32_t skew = Packed::own_skew(source_, job.key_head);
    ring_.await_free();
#pragma unroll 1
    for (int part = 0; part < parts; ++part) {
      await_copies<parts - 1>();
      __syncwarp();
      Packed::template widen<128, Tiles::keys * 128>(ring_.buffer() + row_of(part) * 128,
                                                     landing_ + part * Packed::bytes, skew);
      __syncwarp();
      land(job, tile + 1, part, pages);
    }
    fence_for_wgmma();
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(ring_.full());
    ++ring_.turn;
  }

 private:
  using Packed = PackedRows<Tiles::size>;
  static constexpr int parts = Tiles::keys / 2 / Packed::count;

  __device__ __forceinline__ static int row_of(int part) {
    return (threadIdx.x / 32 % 2 * parts + part) * Packed::count;
  }
  __device__ __forceinline__ static int key_of(const Job& job, int tile, int part) {
    return job.top - (tile + 1) * Tiles::keys + row_of(part);
  }

  // Lane i gets the entry of part i.
  __device__ __forceinline__ int look_up(const Job& job, int tile) const {
    return entry_of(table_, job, key_of(job, tile, threadIdx.x % parts));
  }

  __device__ __forceinline__ void land(const Job& job, int tile, int part, int pages) const {
    const int key = key_of(job, tile, part);
    const int page = __shfl_sync(all_lanes, pages, part);
    if (tile < job.key_tiles) {
      Packed::land(landing_ + part * Packed::bytes, source_.at(page, table_.within_page(key), job.key_head),
                   source_.token_stride, job.present.from(key), PlainReads{});
    }
    commit_copies();
  }

  const PageTable& table_;
  const Heads& source_;
  decltype(Tiles::k)& ring_;
  uint32_t landing_;
  int next_entries_ = 0;
};

// The warps that fetch the keys also take the jobs, and fetch their queries.
template <class Tiles, class Fetcher>
__device__ __forceinline__ void fetch_keys(const HopperArguments& arguments, Tiles& tiles, Fetcher fetcher) {
  const uint32_t items = __ldcg(arguments.counters + 1);
  for (uint32_t ticket = blockIdx.x;; ticket = tiles.next_ticket(arguments)) {
    const Job job = Tiles::job_at(arguments, ticket, items);
    // Whichever buffer comes free sooner is filled first.
    constexpr int tiles_before_queries = Tiles::query_stages == 1 ? 1 : 0;
    if (job.key_tiles == 0) return tiles.announce(arguments, job);
    fetcher.begin(job);
#pragma unroll 1
    for (int tile = 0;; ++tile) {
      if (tile == tiles_before_queries) tiles.announce(arguments, job);
      if (tile == job.key_tiles) break;
      fetcher.fetch(job, tile);
    }
  }
}

// The values are needed a step later.
template <class Tiles, class Fetcher>
__device__ __forceinline__ void fetch_values(Tiles& tiles, Fetcher fetcher) {
  for (Job job = tiles.await_job(); job.key_tiles != 0; job = tiles.await_job()) {
    tiles.q.release(true);
    fetcher.begin(job);
#pragma unroll 1
    for (int tile = 0; tile < job.key_tiles; ++tile) fetcher.fetch(job, tile);
  }
}

template <class Tiles>
__device__ __forceinline__ void fetch_tiles(const HopperArguments& arguments, Tiles& tiles, int warp) {
  const Problem& problem = arguments.problem;
  if constexpr (Tiles::packed) {
    if (warp < 2) {
      fetch_keys(arguments, tiles, PackedFetcher<Tiles>(problem, problem.k, tiles.k, tiles.landings));
    } else {
      fetch_values(tiles, PackedFetcher<Tiles>(problem, problem.v, tiles.v, tiles.landings));
    }
  } else {
    if (warp == 0) fetch_keys(arguments, tiles, BulkFetcher<Tiles, false>(arguments, tiles));
    if (warp == 1) fetch_values(tiles, BulkFetcher<Tiles, true>(arguments, tiles));
  }
}

#endif

}  // namespace gatefuse::cuda::attention
