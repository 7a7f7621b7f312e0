// A row of logits with the peak of each tile, by which most questions about it skip most tiles.
#pragma once

#include <array>
#include <span>

#include "backends/cpu/sample_kernels.h"

namespace gatefuse::cpu {

class TiledLogits {
 public:
  static constexpr int most_tiles = sampling::largest_vocabulary / tile_tokens;

  // With `adjusted`, which has room for whole tiles, it stands for the logits after the adjustments.
  TiledLogits(const SampleKernels& kernels, std::span<const float> logits,
              const Adjustments& adjustments = {}, float* adjusted = nullptr);

  float peak() const { return peak_; }  // NaN counts as infinity

  // The rest needs a finite peak, and counts the logits from `floor` up.
  float operator[](int token) const { return values_[token]; }
  int first_at_peak() const;
  // The sum of the weights e^(logit - peak). `weights`, with room for whole tiles, keeps them for
  // mass_above().
  double mass(float floor, float* weights = nullptr) const;
  double mass_above(int token, const float* weights) const;
  float largest(int rank) const;  // from 1
  void list_likeliest(std::span<int32_t> tokens) const;
  // The token with the highest score. All draws from one row must have the same settings, and no lower floor
  // than the last.
  int draw(const sampling::Settings& settings, float floor);

 private:
  const float* tile(int index) const { return index == whole_tiles_ ? tail_ : values_ + index * tile_tokens; }
  int count(float floor) const;
  float floor_under(int rank) const;
  std::array<float, 2> guesses_around(int rank) const;

  const SampleKernels& kernels_;
  const float* values_;
  int tokens_;
  int tiles_;
  int whole_tiles_;
  float peak_ = -INFINITY;
  float tail_[tile_tokens];
  float peaks_[most_tiles];
  float best_scores_[most_tiles];  // upper bounds, which the draws tighten
};

}  // namespace gatefuse::cpu
