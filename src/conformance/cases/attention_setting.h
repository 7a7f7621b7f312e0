// What the cases of the attention operators vary.
#pragma once

#include "conformance/cases/setting.h"

namespace gatefuse::conformance {

enum class Scores {
  plain,
  peaked,    // a few keys take all the weight, and the peak keeps rising
  huge,      // queries and keys near F16's largest value
  shifted,   // far from 0, and yet close to each other
  flat_top,  // plain, over values that are all F16's largest
};

struct Heads {
  int64_t count = 4;
  int64_t kv_count = 2;
  int64_t size = 64;
  Type kv = Type::f16;
  Type q = kv;
  Type out = q;
  Scores scores = Scores::plain;
  AttentionOptions options;
  int64_t value_size = 0;  // 0 for the keys' size
  bool latent = false;     // the values are the start of the keys, and the rest of those is the rotated part

  int64_t values() const { return value_size != 0 ? value_size : size; }
  std::string text() const;
  Tolerance tolerance() const;
};

// Both sides of each size at which a kernel pads differently are among the multiples of 8; these are tuned.
inline constexpr std::array<int64_t, 3> tuned_sizes{64, 128, 256};
inline constexpr int64_t large_size = 512;  // which has kernels of its own
// Of keys and values. They are not whole vectors, or differ, on both sides of the large size's kernels.
inline constexpr std::array<std::pair<int64_t, int64_t>, 14> unusual_sizes{{{2, 2},
                                                                            {12, 12},
                                                                            {70, 70},
                                                                            {254, 254},
                                                                            {258, 258},
                                                                            {510, 510},
                                                                            {320, 320},
                                                                            {192, 128},
                                                                            {64, 256},
                                                                            {128, 64},
                                                                            {36, 22},
                                                                            {512, 128},
                                                                            {64, 512},
                                                                            {6, 300}}};
inline constexpr std::array hard_scores{Scores::peaked, Scores::huge, Scores::shifted, Scores::flat_top};

// Gives Gaussian views the values that heads.scores asks for.
void shape_scores(const Heads& heads, const Tensor& q, const Tensor& k, const Tensor& v);
void fill_with(const Tensor& view, double value);
Heads random_heads(synthetic::Random& random);

}  // namespace gatefuse::conformance
