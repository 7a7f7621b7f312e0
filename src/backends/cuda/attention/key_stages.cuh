// How the general kernel's keys and values reach shared memory: through two stages, a tile in each.
#pragma once

#include "backends/cuda/attention/packed_rows.cuh"
#include "backends/cuda/attention/shared_tile.cuh"

namespace gatefuse::cuda::attention {

// Keys outside `present` may hold anything, and land as zeros. A Q8_0 tile lands as it is, and is widened
// into the one tile of F16 that lies before the stages.
template <Type type, int size, int keys, int threads, class Reads>
struct KeyStages {
  static constexpr bool packed = type == Type::q8_0;
  static constexpr int tile_bytes = keys * 2 * size;  // of the keys, which the values follow
  using Packed = PackedRows<size>;

  const Problem& problem;
  const int slot;
  const int head;
  const Span present;
  const uint32_t start;
  const Reads reads;

  // Whether a tile is only copied, so that it is worth fetching before it is certain to be complete.
  __device__ __forceinline__ bool only_copies() const {
    return packed || (lands_as_it_is(problem.k) && lands_as_it_is(problem.v));
  }

  // What `fetch` needs of the page table. Lane i has the entry of the tile's keys from 16 i on.
  __device__ __forceinline__ int look_up(int key) const {
    if (key >= present.end) return 0;
    return table().entry(slot, min(key + static_cast<int>(threadIdx.x % (keys / 16) * 16), present.end - 1));
  }

  __device__ __forceinline__ void fetch(int key, int entries) const {
    if (key >= present.end) return;
    const int pages = table().page_to_read(entries);
    const auto row_of = [&](const Heads& source, int row) {
      return source.at(__shfl_sync(all_lanes, pages, row / 16), table().within_page(key + row), head);
    };
    if constexpr (packed) {
      for_own_rows(key, [&](const Heads& source, int row, uint32_t landing, uint32_t) {
        Packed::land(landing, row_of(source, row), source.token_stride, present.from(key + row), reads);
      });
    } else {
      const auto fill = [&](uint32_t tile, const Heads& source) {
        const bool copies = lands_as_it_is(source) || lands_as_bfloats<type>(source);
        if (copies && table().share_a_page(0, keys - 1)) {
          const char* first = source.at(pages, table().within_page(key), head);
          copy_tile<size, keys, threads>(tile, present.from(key), source.size, reads,
                                         [&](int row) { return first + row * source.token_stride; });
        } else {
          gather_tile<type, size, keys, threads>(tile, source, present.from(key), 1, copies,
                                                 [&](int row) { return row_of(source, row); });
        }
      };
      fill(tile_of(key), problem.k);
      fill(tile_of(key) + tile_bytes, problem.v);
    }
  }

  // Turns what this thread's copies brought into operands. After that, a packed stage is free again.
  __device__ __forceinline__ void finish(int key) const {
    if constexpr (packed) {
      __syncwarp();
      for_own_rows(key, [&](const Heads& source, int, uint32_t landing, uint32_t target) {
        Packed::template widen<2 * size, 128>(target, landing, Packed::own_skew(source, head));
      });
      __syncwarp();
    } else {
      if (lands_as_bfloats<type>(problem.k)) convert_landed<size, keys, threads>(tile_of(key));
      if (lands_as_bfloats<type>(problem.v)) convert_landed<size, keys, threads>(tile_of(key) + tile_bytes);
    }
  }

  __device__ __forceinline__ uint32_t tile_of(int key) const {
    return packed ? start : start + stage_of(key) * 2 * tile_bytes;
  }

 private:
  __device__ __forceinline__ const PageTable& table() const { return problem.sequences.table; }
  __device__ __forceinline__ static uint32_t stage_of(uint32_t key) { return key / keys % 2; }
  __device__ __forceinline__ static bool lands_as_it_is(const Heads& source) {
    return source.type == type && source.aligned;
  }

  // The warps take turns at 16 packed rows, of the keys and then of the values.
  template <class Visit>
  __device__ __forceinline__ void for_own_rows(int key, Visit visit) const {
    const uint32_t stage = start + 2 * tile_bytes + stage_of(key) * 2 * keys * Packed::stride;
#pragma unroll
    for (int first = 0; first < 2 * keys; first += threads / 2) {
      const int row = first + threadIdx.x / 32 * 16;
      const bool is_value = threads / 2 <= keys ? first >= keys : row >= keys;
      visit(is_value ? problem.v : problem.k, is_value ? row - keys : row, stage + row * Packed::stride,
            start + row * 2 * size);
    }
  }
};

}  // namespace gatefuse::cuda::attention
