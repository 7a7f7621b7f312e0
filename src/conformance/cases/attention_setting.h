// What the cases of both attention operators vary.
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

  std::string text() const;
  Tolerance tolerance() const;
};

// Both sides of each size at which a kernel pads differently are among the multiples of 8; these are tuned.
inline constexpr std::array<int64_t, 3> tuned_sizes{64, 128, 256};
inline constexpr std::array hard_scores{Scores::peaked, Scores::huge, Scores::shifted, Scores::flat_top};

// Gives Gaussian views the values that heads.scores asks for.
void shape_scores(const Heads& heads, const Tensor& q, const Tensor& k, const Tensor& v);
void fill_with(const Tensor& view, double value);
Heads random_heads(synthetic::Random& random);

}  // namespace gatefuse::conformance
