#pragma once

#include "base/portable.h"
#include "ops/checker.h"
#include "ops/sample_rules.h"

namespace gatefuse {

// Finds how far the drafts of each sequence were right. A sequence's first token is kept, and each further
// one if the token before it is kept and drew it. A negative draw matches nothing.
struct AcceptDrafts {
  static constexpr const char* name = "accept_drafts";
  Tensor tokens;  // i32 [T]
  Tensor draws;   // i32 [T], from the logits of each token
  Tensor starts;  // i32 [S], each taken as 0 to T. A sequence ends at the next one, and the last at T
  // The results, i32 [S]: the last token that is kept, and its draw. Both are -1 for a sequence without
  // tokens.
  Tensor rows;
  Tensor next_tokens;

  // Optional, i32 [N, T] and [N, S]: chosen[n, s] = table[n, rows[s]], or -1.
  Tensor table;
  Tensor chosen;
  // Optional, as in Sample, with i32 [S]: the draws of the tokens that are kept are counted.
  Tensor counts;
  Tensor count_rows;

  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(tokens);
    GATEFUSE_FIELD(draws);
    GATEFUSE_FIELD(starts);
    GATEFUSE_FIELD(table, Field::optional);
    GATEFUSE_FIELD(counts, Field::optional | Field::updated);
    GATEFUSE_FIELD(count_rows, Field::optional);
    GATEFUSE_FIELD(chosen, Field::optional | Field::output);
    GATEFUSE_FIELD(rows, Field::output);
    GATEFUSE_FIELD(next_tokens, Field::output);
  }
};

// The call as kernels see it. A sequence is a few comparisons, so one thread serves it.
class Acceptance {
 public:
  explicit Acceptance(const AcceptDrafts& call);

  GATEFUSE_INLINE int sequences() const { return starts_.columns; }

  GATEFUSE_INLINE void settle(int sequence) const {
    const int first = start(sequence);
    const int end = start(sequence + 1);
    int last = first < end ? first : -1;
    while (last >= 0 && last + 1 < end && draws_[0][last] >= 0 && draws_[0][last] == tokens_[0][last + 1])
      ++last;
    rows_[0][sequence] = last;
    next_tokens_[0][sequence] = last >= 0 ? draws_[0][last] : -1;
    for (int entry = 0; entry < table_.rows; ++entry)
      chosen_[entry][sequence] = last >= 0 ? table_[entry][last] : -1;

    const int count_row = counts_.rows != 0 ? count_rows_[0][sequence] : -1;
    if (count_row < 0 || count_row >= counts_.rows) return;
    for (int token = first; token <= last; ++token) {
      const int32_t draw = draws_[0][token];
      if (draw >= 0 && draw < counts_.columns)
        counts_[count_row][draw] = sampling::with_another_draw(counts_[count_row][draw]);
    }
  }

 private:
  struct Integers {
    explicit Integers(const Tensor& tensor);
    GATEFUSE_INLINE int32_t* operator[](int row) const {
      return reinterpret_cast<int32_t*>(data + row * stride);
    }

    std::byte* data;
    int64_t stride;
    int rows;
    int columns;
  };

  GATEFUSE_INLINE int start(int sequence) const {
    const int given = sequence < sequences() ? starts_[0][sequence] : tokens_.columns;
    return given < 0 ? 0 : given < tokens_.columns ? given : tokens_.columns;
  }

  Integers tokens_, draws_, starts_, rows_, next_tokens_, table_, chosen_, counts_, count_rows_;
};

}  // namespace gatefuse
