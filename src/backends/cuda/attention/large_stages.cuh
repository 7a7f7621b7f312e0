// How the keys and values of large heads reach shared memory. Two tiles are on their way at a time.
#pragma once

#include "backends/cuda/attention/packed_rows.cuh"
#include "backends/cuda/attention/shared_tile.cuh"

namespace gatefuse::cuda::attention {

// Keys outside `present` may hold anything, and land as zeros, as do the columns past a head's end. A thread
// always works within the same 16 keys of a tile. A Q8_0 tile lands as it is, with each panel as a head of 64
// values, and is widened into the one tile of F16 that lies before the landings.
template <LargeForm form, bool latent, class Reads>
struct LargeStages {
  static constexpr LargeShape shape = large_shape(form, latent);
  static constexpr int keys = shape.keys;
  static constexpr int value_panels = shape.value_panels;
  static constexpr int key_panels = shape.key_panels;
  static constexpr int stages = shape.stages;
  static constexpr int panel_bytes = shape.panel_bytes();
  static constexpr int tile_bytes = shape.tile_bytes();
  static constexpr int landing_bytes = shape.landing_bytes();
  using Packed = PackedRows<64>;

  const Problem& problem;
  const int slot;
  const int head;
  const Span present;
  const uint32_t start;
  const Reads reads;
  const bool packed;

  // Whether a tile is only copied, so that it is worth fetching before it is certain to be complete.
  __device__ __forceinline__ bool only_copies() const { return packed || copies_rows(); }

  // What `fetch` needs of the page table.
  __device__ __forceinline__ int look_up(int key) const {
    return key < present.end ? table().entry(slot, min(key + own_run(), present.end - 1)) : 0;
  }

  __device__ __forceinline__ void fetch_rows(int key, int entry) const {
    if (key >= present.end) return;
    const int page = table().page_to_read(entry);
    const int token = table().within_page(key + own_row());
    const int column = threadIdx.x % 8 * 8;
    const bool exists = present.holds(key + own_row());
    const char* const rows[2] = {problem.v.at(page, token, head), problem.k.at(page, token, head)};
    if (form == LargeForm::warpgroups || copies_rows()) {
      for_own_pieces<true>(key, [&](bool is_key, int panel, uint32_t target) {
        reads.copy(target, rows[is_key] + 2 * column + 128 * panel,
                   exists && column + 64 * panel < source(is_key).size ? 16 : 0);
      });
      return;
    }
    for_own_pieces<false>(key, [&](bool is_key, int panel, uint32_t target) {
      const Heads& from = source(is_key);
      const int first = column + 64 * panel;
      shared_object<uint4>(target) =
          exists && first < from.size
              ? convert_eight<Type::f16>(rows[is_key], from.type, from.aligned, first, from.size, 1)
              : uint4{};
    });
  }

  __device__ __forceinline__ void fetch_packed(int key, int entry) const {
    if (key >= present.end) return;
    const int page = table().page_to_read(entry);
    const int first = key + own_run();
    for_own_panels(key, [&](const Heads& from, int panel, uint32_t landing, uint32_t) {
      Packed::land(landing, from.at(page, table().within_page(first), head) + packed_panel_bytes * panel,
                   from.token_stride, 64 * panel < from.size ? present.from(first) : Span{0, 0}, reads);
    });
  }

  // Turns what this thread's copies brought into operands. After that, a packed stage is free again.
  __device__ __forceinline__ void finish(int key) const {
    if (packed) {
      __syncwarp();
      for_own_panels(key, [&](const Heads& from, int panel, uint32_t landing, uint32_t target) {
        Packed::widen<128, 0>(target, landing,
                              (Packed::own_skew(from, head) + packed_panel_bytes * panel) % 16);
      });
      __syncwarp();
    } else if (problem.k.type == Type::bf16 && copies_rows()) {
      for_own_pieces<false>(key, [&](bool, int, uint32_t target) { convert_landed_piece(target); });
    }
  }

  __device__ __forceinline__ uint32_t tile_of(int key) const {
    return packed ? start : start + static_cast<uint32_t>(key) / keys % stages * tile_bytes;
  }

 private:
  static constexpr int packed_panel_bytes = 2 * formats::Q8_0::block_bytes;
  static constexpr int run_warps = LargeShape::warps / (keys / 16);

  __device__ __forceinline__ const PageTable& table() const { return problem.sequences.table; }
  __device__ __forceinline__ const Heads& source(bool is_key) const { return is_key ? problem.k : problem.v; }
  __device__ __forceinline__ bool copies_rows() const {
    return problem.k.has_pieces() && problem.v.has_pieces();
  }
  __device__ __forceinline__ static int own_row() { return threadIdx.x / 8 % keys; }
  __device__ __forceinline__ static int own_run() { return threadIdx.x / 32 / run_warps * 16; }

  // A thread has one piece of 16 bytes in each panel, or with 16 keys in every second one.
  template <bool unrolls, class Visit>
  __device__ __forceinline__ void for_own_pieces(int key, Visit visit) const {
    constexpr int step = 32 / keys;
    static_assert(key_panels % step == 0);
    const int first = step == 1 ? 0 : threadIdx.x / 8 / keys;
    const uint32_t target = tile_of(key) + first * panel_bytes + piece_offset<64>(own_row(), threadIdx.x % 8);
#pragma unroll(unrolls ? 16 : 1)
    for (int i = 0; i < value_panels; i += step) visit(false, first + i, target + i * panel_bytes);
#pragma unroll(unrolls ? 16 : 1)
    for (int i = 0; i < key_panels; i += step)
      visit(true, first + i, target + (value_panels + i) * panel_bytes);
  }

  // The warps of a run of keys take turns at its packed panels.
  template <class Visit>
  __device__ __forceinline__ void for_own_panels(int key, Visit visit) const {
    const uint32_t stage = start + tile_bytes + static_cast<uint32_t>(key) / keys % 2 * landing_bytes;
#pragma unroll 1
    for (int panel = threadIdx.x / 32 % run_warps; panel < value_panels + key_panels; panel += run_warps) {
      const int row = panel * keys + own_run();
      visit(source(panel >= value_panels), panel % value_panels, stage + row * Packed::stride,
            start + row * 128);
    }
  }
};

}  // namespace gatefuse::cuda::attention
