// Attention for one token. A block takes up to 8 query heads of one key head, and one split of the keys. If
// there are several splits, all warps of the grid then join them, four results each.
#pragma once

#include "backends/cuda/layers/key_tiles.cuh"
#include "backends/cuda/moe/ranking.cuh"

namespace gatefuse::cuda::layers {

using attention::Piece;

// A split's Piece travels as three pairs of 64-bit words, each a float and the number of its stage. So all
// layers can use the same words. They lie as [head][quad][split], which suits the warp that joins them.
class Records {
 public:
  __device__ __forceinline__ Records(const Worker& worker, const Attention& attention, int head, int quad)
      : tag_(uint64_t{static_cast<uint32_t>(worker.stage)} << 32),
        first_(reinterpret_cast<ulonglong2*>(worker.mail(worker.arguments.partials)) +
               ((head << (attention.size_bits - 2)) + quad) * attention.most_splits * pairs) {}

  __device__ __forceinline__ void post(int split, const Piece& piece) const {
    const auto tagged = [&](float low, float high) {
      return ulonglong2{tag_ | __float_as_uint(low), tag_ | __float_as_uint(high)};
    };
    store_relaxed(at(split, 0), tagged(piece.summary.x, piece.summary.y));
    store_relaxed(at(split, 1), tagged(piece.values.x, piece.values.y));
    store_relaxed(at(split, 2), tagged(piece.values.z, piece.values.w));
  }

  __device__ __forceinline__ Piece collect(int split) const {
    ulonglong2 words[pairs];
    uint64_t differences;
    do {
#pragma unroll
      for (int i = 0; i < pairs; ++i) words[i] = load_relaxed(at(split, i));
      differences = 0;
#pragma unroll
      for (const ulonglong2& pair : words) differences |= (pair.x ^ tag_) | (pair.y ^ tag_);
    } while (differences >> 32 != 0);
    const auto value = [](uint64_t word) { return __uint_as_float(static_cast<uint32_t>(word)); };
    return {{value(words[0].x), value(words[0].y)},
            {value(words[1].x), value(words[1].y), value(words[2].x), value(words[2].y)}};
  }

 private:
  static constexpr int pairs = Attention::record_words / 4;

  __device__ __forceinline__ ulonglong2* at(int split, int pair) const {
    return first_ + split * pairs + pair;
  }

  uint64_t tag_;
  ulonglong2* first_;
};

// The sink and the gate of four results, which are asked for well before the results are there.
class Finish {
 public:
  __device__ __forceinline__ Finish(const Worker& worker, const Attention& attention, int head, int quad,
                                    bool is_wanted)
      : worker_(worker), attention_(attention), head_(head), column_(4 * quad) {
    if (is_wanted && attention.gate != absent)
      logits_ = load_relaxed(reinterpret_cast<const float4*>(gate()));
    if (is_wanted && attention.sinks != nullptr) sink_ = __ldg(attention.sinks + head);
  }

  __device__ __forceinline__ void post(const Piece& piece) const {
    float sum = piece.summary.y;
    if (attention_.sinks != nullptr)
      sum += power_of_two(fmaf(sink_, static_cast<float>(M_LOG2E), -piece.summary.x * attention_.scale));
    float4 values = piece.values * (piece.summary.y == 0 ? 0.0F : __fdividef(1.0F, sum));
    if (attention_.gate != absent) {
      const float4 logits = collect_one(logits_, gate());
      values =
          values * float4{logistic(logits.x), logistic(logits.y), logistic(logits.z), logistic(logits.w)};
    }
    layers::post(worker_.mail(attention_.out) + (head_ << attention_.size_bits) + column_, values);
  }

 private:
  __device__ __forceinline__ const float* gate() const {
    return worker_.mail(attention_.gate) + head_ * attention_.query_step + column_;
  }

  const Worker& worker_;
  const Attention& attention_;
  int head_;
  int column_;
  float4 logits_{};
  float sink_ = 0;
};

// Of the teams that had keys.
__device__ __forceinline__ Piece join_teams(const Worker& worker, const Attention& attention, int teams,
                                            int row, int quad) {
  constexpr int warp_quads = Attention::warp_columns / 4;
  const AttentionScratch& scratch = *worker.scratch<AttentionScratch>();
  const int team_warps = (1U << attention.size_bits) / Attention::warp_columns;
  Piece total;
#pragma unroll 4
  for (int team = 0; team < teams; ++team)
    total.summary.x = fmaxf(total.summary.x, scratch.summaries[team * team_warps][row].x);
#pragma unroll 4
  for (int team = 0; team < teams; ++team) {
    const int warp = team * team_warps + quad / warp_quads;
    const float2 summary = scratch.summaries[warp][row];
    const float factor = power_of_two((summary.x - total.summary.x) * attention.scale);
    total.summary.y = fmaf(summary.y, factor, total.summary.y);
    total.values = add_scaled(total.values, scratch.of_warps[warp].values[row][quad % warp_quads], factor);
  }
  return total;
}

// Leaves the teams' results in the scratch.
template <bool packed>
__device__ __forceinline__ void attend_keys(const Worker& worker, const Attention& attention,
                                            const Split& split, int first_head, int rows) {
  const int kv_head = split.kv_head;
  KeyTiles<packed> tiles(worker, attention, split);
  // A tile of fewer rows repeats its last.
  if (const int row = worker.from_the_last(); row <= value_row) {
    const int place = row < key_row
                          ? attention.q + (first_head + min(row, rows - 1)) * attention.query_step
                          : (row == key_row ? attention.k : attention.v) + (kv_head << attention.size_bits);
    prepare_head<packed>(worker, attention, row, place);
  }
  __syncwarp();
  synchronize_workers();
  if (split.index == 0 && split.first_member == 0 && worker.warp >= Block::workers - 2)
    write_cache(worker, attention, worker.warp % 2, kv_head);
  if (tiles.has_keys()) tiles.attend();
}

__device__ __forceinline__ void attend_split(const Worker& worker, const Attention& attention,
                                             const Split& split) {
  const int first_head = split.kv_head * attention.group + split.first_member;
  const int rows = min(attention.group - split.first_member, Attention::tile_rows);
  if (attention.packed) {
    attend_keys<true>(worker, attention, split, first_head, rows);
  } else {
    attend_keys<false>(worker, attention, split, first_head, rows);
  }

  const int row = threadIdx.x >> (attention.size_bits - 2);
  const int quad = threadIdx.x - (row << (attention.size_bits - 2));
  const Finish finish(worker, attention, first_head + row, quad, row < rows && split.count == 1);
  __syncwarp();
  synchronize_workers();
  if (row < rows) {
    const int teams =
        divide_up(min(split.span.end - split.first, round_keys(attention)), Attention::tile_keys);
    const Piece piece = join_teams(worker, attention, teams, row, quad);
    if (split.count == 1) {
      finish.post(piece);
    } else {
      Records(worker, attention, first_head + row, quad).post(split.index, piece);
    }
  }
  __syncwarp();
}

// A lane takes a split.
__device__ __forceinline__ void join_splits(const Worker& worker, const Attention& attention, int splits) {
  const int quad_bits = attention.size_bits - 2;
  const int tasks = attention.kv_heads * attention.group << quad_bits;
#pragma unroll 1
  for (int task = worker.warp * gridDim.x + blockIdx.x; task < tasks; task += Block::workers * gridDim.x) {
    const int head = task >> quad_bits;
    const int quad = task - (head << quad_bits);
    const Finish finish(worker, attention, head, quad, threadIdx.x % 32 == 0);
    const Records records(worker, attention, head, quad);
    Piece own;
#pragma unroll 1
    for (int split = threadIdx.x % 32; split < splits; split += 32)
      own.add(records.collect(split), attention.scale);
    __syncwarp();
    const float peak = warp_largest(own.summary.x);
    const float factor = power_of_two((own.summary.x - peak) * attention.scale);
    const float4 values = own.values * factor;
    const Piece total{{peak, warp_sum(own.summary.y * factor)},
                      {warp_sum(values.x), warp_sum(values.y), warp_sum(values.z), warp_sum(values.w)}};
    if (threadIdx.x % 32 == 0) finish.post(total);
    __syncwarp();
  }
}

__device__ __forceinline__ void run_attention(const Worker& worker, const Attention& attention) {
  const Split split(attention, worker.memory.token);
  if (split.index < split.count) attend_split(worker, attention, split);
  if (split.count > 1) join_splits(worker, attention, split.count);
  synchronize_workers();
}

}  // namespace gatefuse::cuda::layers
