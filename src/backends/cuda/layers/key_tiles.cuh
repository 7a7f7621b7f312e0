// A warp's part in attention: 64 columns of 16 keys and values at a time, which go from memory straight to
// registers. They are the wide operand of the matrix instruction, and the tile's 8 rows are the narrow one.
// The warps that have the other columns form its team, and add their scores up through shared memory.
#pragma once

#include "backends/cuda/attention/key_sums.cuh"
#include "backends/cuda/attention/streaming.cuh"
#include "backends/cuda/layers/heads.cuh"
#include "backends/cuda/layers/packed_pieces.cuh"
#include "backends/cuda/layers/splits.cuh"
#include "backends/cuda/ptx/bulk_copy.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace gatefuse::cuda::layers {

using attention::power_of_two;

// Lane (g, j) = (lane / 4, lane % 4) has columns 8j and 32 + 8j on of keys g and g + 8, and columns 8g on of
// values 2j, 2j + 1, 2j + 8 and 2j + 9. Its results are those of rows 2j and 2j + 1.
template <bool packed>
class KeyTiles {
 public:
  // In each round, the teams take neighbouring tiles.
  __device__ __forceinline__ KeyTiles(const Worker& worker, const Attention& attention, const Split& split)
      : worker_(worker),
        attention_(attention),
        span_(split.span),
        first_(split.first + team() * Attention::tile_keys),
        step_(round_keys(attention)) {
    if (!has_keys()) return;
    look_up();
    offset_ = split.kv_head * attention.head_stride + skipped_bytes();
    // The short caches of all layers fit in L2 together, and are better left there.
    const bool is_long = __all_sync(all_lanes, min(worker.memory.token.keys, attention.window) > 512);
    reads_ = {is_long ? read_once_policy() : normal_policy()};
    const int64_t tile = tile_offset(0, 0);
    fetch_keys(first_, tile);
    fetch_values(first_, tile);
  }

  __device__ __forceinline__ bool has_keys() const { return first_ < span_.end; }

  // Leaves the results in the scratch.
  __device__ __forceinline__ void attend() {
    const int lane = threadIdx.x % 32;
    const Token& token = worker_.memory.token;
    const int own_key = token.written_slot == token.slot ? token.position : -1;
    const uint4 queries[2] = {head_piece(lane / 4, lane % 4), head_piece(lane / 4, 4 + lane % 4)};
#pragma unroll 1
    for (int round = 0; has_keys(); first_ += step_, round = (round + 1) % listed_rounds) {
      if (static_cast<uint32_t>(own_key - first_) < Attention::tile_keys && span_.holds(own_key))
        insert_own(own_key - first_);
      if constexpr (packed) {
#pragma unroll
        for (int i = 0; i < 4; ++i) keys_[i] = widen_packed(keys_[i], key_piece(i));
      }
      const float4 scores = score(queries);
      const bool goes_on = first_ + step_ < span_.end;
      int64_t next = 0;
      if (goes_on) {
        next = tile_offset(round, 1);
        fetch_keys(first_ + step_, next);
      }
      add_values(add_team(scores, round % 2));
      if (!goes_on) break;
      fetch_values(first_ + step_, next);
      if (round == listed_rounds - 1) look_up(1);
    }
    if (team_warps() > 1) synchronize_team(team(), team_warps());
    store_results();
  }

 private:
  static constexpr int listed_rounds = 16;  // between two look-ups

  __device__ __forceinline__ int team_warps() const {
    return (1U << attention_.size_bits) / Attention::warp_columns;
  }
  __device__ __forceinline__ int team() const {
    return worker_.warp * Attention::warp_columns >> attention_.size_bits;
  }
  __device__ __forceinline__ AttentionScratch& scratch() const {
    return *worker_.scratch<AttentionScratch>();
  }
  __device__ __forceinline__ static int key_of(int i) { return threadIdx.x % 32 / 4 + 8 * i; }
  __device__ __forceinline__ static int value_of(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 2 * 8; }
  __device__ __forceinline__ static int key_piece(int i) { return i / 2 * 4 + threadIdx.x % 4; }
  __device__ __forceinline__ static int value_piece() { return threadIdx.x % 32 / 4; }

  // Of a cached head, before the warp's columns.
  __device__ __forceinline__ int skipped_bytes() const {
    return (worker_.warp & (team_warps() - 1)) *
           (packed ? 2 * formats::Q8_0::block_bytes : 2 * Attention::warp_columns);
  }

  // Eight of the warp's columns, of a head of halves.
  __device__ __forceinline__ uint4 head_piece(int row, int piece) const {
    const int first = (worker_.warp & (team_warps() - 1)) * Attention::warp_columns / 8;
    return reinterpret_cast<const uint4*>(scratch().heads[row])[first + piece];
  }

  // Lane n gets the page table's entry for the nth round, from so many rounds ahead on.
  __device__ __forceinline__ void look_up(int ahead = 0) {
    const int first = first_ + (ahead + threadIdx.x % 32) * step_;
    entries_ = first < span_.end ? attention_.table.entry(worker_.memory.token.slot, first) : 0;
  }

  // Of the warp's part of a later tile. `round` counts from the last look-up.
  __device__ __forceinline__ int64_t tile_offset(int round, int ahead) const {
    return key_offset(attention_, __shfl_sync(all_lanes, entries_, round + ahead), first_ + ahead * step_) +
           offset_;
  }

  // Keys outside the span may hold NaN, so they repeat the nearest one in it.
  __device__ __forceinline__ uint32_t nearest(int first, int key) const {
    return max(min(key, span_.end - 1 - first), span_.begin - first);
  }

  // From the start of the warp's columns in row(i).
  template <class Row, class Piece>
  __device__ __forceinline__ void fetch(uint4 (&pieces)[4], Row row, Piece piece) const {
    if constexpr (packed) {
#pragma unroll
      for (int i = 0; i < 4; ++i) pieces[i] = load_packed(row(i), piece(i));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) pieces[i] = reads_.load(row(i) + 16 * piece(i));
    }
  }

  __device__ __forceinline__ void fetch_keys(int first, int64_t offset) {
    const char* tile = attention_.caches[0] + offset;
    const uint32_t stride = attention_.token_stride;
    fetch(
        keys_, [&](int i) { return tile + uint64_t{nearest(first, key_of(i % 2))} * stride; },
        [](int i) { return key_piece(i); });
  }

  __device__ __forceinline__ void fetch_values(int first, int64_t offset) {
    const char* tile = attention_.caches[1] + offset;
    const uint32_t stride = attention_.token_stride;
    fetch(
        values_, [&](int i) { return tile + uint64_t{nearest(first, value_of(i))} * stride; },
        [](int /*i*/) { return value_piece(); });
  }

  __device__ __forceinline__ uint4 own_piece(int row, int piece) const {
    if (!packed) return head_piece(row, piece);
    return load_packed(reinterpret_cast<const char*>(scratch().heads[row]) + skipped_bytes(), piece);
  }

  // The cache may not have the token's own key and value yet.
  __device__ __forceinline__ void insert_own(uint32_t key) {
    const uint4 own_keys[2] = {own_piece(key_row, key_piece(0)), own_piece(key_row, key_piece(2))};
    const uint4 own_values = own_piece(value_row, value_piece());
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (nearest(first_, key_of(i % 2)) == key) keys_[i] = own_keys[i / 2];
      if (nearest(first_, value_of(i)) == key) values_[i] = own_values;
    }
  }

  __device__ __forceinline__ float4 score(const uint4 (&queries)[2]) const {
    float scores[2][4] = {};
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      const uint4 upper = keys_[2 * piece];
      const uint4 lower = keys_[2 * piece + 1];
      const uint32_t left[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
      multiply_f16(scores[0], left, queries[piece].x, queries[piece].y);
      multiply_f16(scores[1], left + 4, queries[piece].z, queries[piece].w);
    }
    return {scores[0][0] + scores[1][0], scores[0][1] + scores[1][1], scores[0][2] + scores[1][2],
            scores[0][3] + scores[1][3]};
  }

  __device__ __forceinline__ float4 add_team(float4 own, int turn) const {
    const int warps = team_warps();
    if (warps == 1) return own;
    const int lane = threadIdx.x % 32;
    scratch().of_warps[worker_.warp].scores[turn][lane] = own;
    synchronize_team(team(), warps);
    float4 all{};
#pragma unroll 2
    for (int i = 0; i < warps; ++i)
      all = add_scaled(all, scratch().of_warps[team() * warps + i].scores[turn][lane], 1);
    return all;
  }

  __device__ __forceinline__ void add_values(float4 scores) {
    float weights[4] = {scores.x, scores.y, scores.z, scores.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[i] = span_.holds(first_ + key_of(i / 2)) ? weights[i] : -INFINITY;
    sums_.weigh(weights, attention_.scale);
    if constexpr (packed) {
#pragma unroll
      for (uint4& piece : values_) piece = widen_packed(piece, value_piece());
    }
    sums_.add_values(weights, [&](int key, int i) {
      const uint4& words = values_[key];
      return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
    });
  }

  __device__ __forceinline__ void store_results() const {
    const int g = threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = threadIdx.x % 4 * 2 + i;
#pragma unroll
      for (int quad = 0; quad < 2; ++quad)
        scratch().of_warps[worker_.warp].values[row][2 * g + quad] = sums_.quad(i, quad);
      const float2 summary = sums_.summary(i);
      if (g == 0) scratch().summaries[worker_.warp][row] = summary;
    }
    __syncwarp();
  }

  const Worker& worker_;
  const Attention& attention_;
  Span span_;
  int first_;
  int step_;
  int offset_ = 0;
  int entries_ = 0;
  attention::StreamingReads reads_{};
  uint4 keys_[4] = {};
  uint4 values_[4] = {};
  attention::KeySums<Attention::warp_columns> sums_;
};

}  // namespace gatefuse::cuda::layers
