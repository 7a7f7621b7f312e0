#pragma once

#include "ops/checker.h"

namespace gatefuse {

inline constexpr int most_top_tokens = 32;

// What Sample gives in place of a token.
inline constexpr int32_t unusable_logits = -1;  // a logit is NaN, or the largest is not finite
inline constexpr int32_t nothing_allowed = -2;  // the mask and the bias leave no token

// Draws one token from each row of logits.
// 1. The bias is added. Then, for a token that the prompt holds or that was drawn, the repetition penalty
//    divides a positive logit and multiplies a negative one. A token that was drawn n > 0 times loses
//    presence + n frequency. A token that the mask leaves out becomes minus infinity.
// 2. top_k, top_p and min_p cut the candidates down in that order. Tokens that tie at a cut all stay.
// 3. The temperature applies, and a candidate is drawn. A temperature of 0 takes the largest logit, and of
//    several the lowest token.
// A row's draw depends on its own arguments alone, and its random numbers on the seed and the position.
struct Sample {
  static constexpr const char* name = "sample";
  Tensor logits;  // f32 [R, V]
  Tensor tokens;  // the result, i32 [R]

  // All of these are optional, and one that is left out or out of range changes nothing. Without
  // temperatures, all are 0.
  Tensor temperatures;  // f32 [R]
  Tensor top_k;         // i32 [R]; 0 keeps all
  Tensor top_p;         // f32 [R]; keeps the fewest whose probabilities reach this share
  Tensor min_p;         // f32 [R]; keeps those at least this likely, relative to the likeliest
  Tensor seeds;         // i64 [R]
  Tensor positions;     // i32 [R]

  // Optional tables. Each comes with i32 [R] that names its row for each row of logits, or any other number
  // for none.
  Tensor bias;  // f32 [any, V]
  Tensor bias_rows;
  Tensor mask;  // i32 [any, ceil(V / 32)]: bit v % 32 of word v / 32 allows token v
  Tensor mask_rows;
  // i32 [any, V]: twice the times that a token was drawn, plus 1 if the prompt holds it. The draw is counted,
  // so no two rows of logits may name the same row.
  Tensor counts;
  Tensor count_rows;
  Tensor penalties;  // with counts, f32 [R, 3]: repetition, presence and frequency

  // Optional results, of the logits as they were given.
  Tensor log_probabilities;      // f32 [R], of the drawn tokens
  Tensor top_tokens;             // i32 [R, N], the likeliest first and of equals the lowest; N <= min(V, 32)
  Tensor top_log_probabilities;  // with top_tokens, f32 [R, N]

  // Optional with counts, i32 [R] each, for logits that follow tokens that may yet be taken back. Row r takes
  // the last depths[r] of drafts[0] to drafts[r] as drawn too. No draw is then counted, so rows may share
  // counts.
  Tensor drafts;
  Tensor depths;

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(logits);
    GATEFUSE_FIELD(temperatures, Field::optional);
    GATEFUSE_FIELD(top_k, Field::optional);
    GATEFUSE_FIELD(top_p, Field::optional);
    GATEFUSE_FIELD(min_p, Field::optional);
    GATEFUSE_FIELD(seeds, Field::optional);
    GATEFUSE_FIELD(positions, Field::optional);
    GATEFUSE_FIELD(bias, Field::optional);
    GATEFUSE_FIELD(bias_rows, Field::optional);
    GATEFUSE_FIELD(mask, Field::optional);
    GATEFUSE_FIELD(mask_rows, Field::optional);
    GATEFUSE_FIELD(counts, Field::optional | Field::updated);
    GATEFUSE_FIELD(count_rows, Field::optional);
    GATEFUSE_FIELD(penalties, Field::optional);
    GATEFUSE_FIELD(tokens, Field::output);
    GATEFUSE_FIELD(log_probabilities, Field::optional | Field::output);
    GATEFUSE_FIELD(top_tokens, Field::optional | Field::output);
    GATEFUSE_FIELD(top_log_probabilities, Field::optional | Field::output);
    GATEFUSE_FIELD(drafts, Field::optional);
    GATEFUSE_FIELD(depths, Field::optional);
  }
};

}  // namespace gatefuse
