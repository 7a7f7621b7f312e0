// Block-sparse attention, in two steps: an indexer chooses blocks of neighbouring keys for each query, and
// attention then reads only those.
#pragma once

#include "base/portable.h"
#include "ops/attention.h"
#include "ops/key_value_cache.h"

namespace gatefuse {

inline constexpr int sparse_head_step = 16;
inline constexpr int largest_sparse_head = 256;
inline constexpr int largest_sparse_group = 64;  // of heads with one key head
inline constexpr int most_index_values = 1024;   // in all heads of a token's query
inline constexpr int most_block_tokens = 256;
inline constexpr int most_chosen_blocks = 1 << 16;

// The arrays of BlockedQueries, as kernels read them.
struct QueryList {
  const int32_t* slots;
  const int32_t* positions;
  uint32_t slot_count;
  uint32_t capacity;
  int block_tokens;

  // Of the token's sequence, up to the token itself. 0 if that lies outside the cache.
  GATEFUSE_INLINE int length(int64_t token) const {
    const auto position = static_cast<uint32_t>(positions[token]);
    const bool exists = static_cast<uint32_t>(slots[token]) < slot_count && position < capacity;
    return exists ? static_cast<int>(position + 1) : 0;
  }
  GATEFUSE_INLINE int whole_blocks(int64_t token) const { return length(token) / block_tokens; }
  // The keys of the entries that count in the token's list, which has room for `width`.
  GATEFUSE_INLINE int listed_keys(int64_t token, int width) const {
    const int begun = divide_up(length(token), block_tokens);
    return (begun < width ? begun : width) * block_tokens;
  }
  // The position of one of those keys, or -1 if a token with this length does not see it.
  GATEFUSE_INLINE int listed_position(const int32_t* blocks, int index, int length) const {
    const int64_t position = int64_t{blocks[index / block_tokens]} * block_tokens + index % block_tokens;
    return position >= 0 && position < length ? static_cast<int>(position) : -1;
  }
};

// Where each query stands in a cache of F16 or Q8_0, which is laid out as key_value_cache.h says. Block b
// holds the positions from b block_tokens on. A key whose page lies outside the pool is read from page 0.
struct BlockedQueries {
  Tensor slots;       // i32 [T]
  Tensor positions;   // i32 [T]
  Tensor page_table;  // optional
  int32_t block_tokens = 0;

  QueryList list(const Tensor& cache) const;
  // Also checks the cache, for a q [T, heads, size] that has been checked.
  void check(Checker& checker, const Tensor& q, const Tensor& cache, int64_t kv_heads) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(slots);
    GATEFUSE_FIELD(positions);
    GATEFUSE_FIELD(page_table, Field::optional);
    GATEFUSE_FIELD(block_tokens, Field::required);
  }
};

// A block's key is the cache's row at its last position, and its score is the sum over the heads of
// max(q . key, 0), in which NaN counts as 0. A token's list holds the top_k best of the blocks that are whole
// at its position, in rising order; then its own block, if that is not whole; and then -1. Of equal scores
// the lower block wins. A token that lies outside the cache lists nothing.
struct SelectBlocks {
  static constexpr const char* name = "select_blocks";
  Tensor q;        // floats [T, heads, size]
  Tensor k_cache;  // with one head
  BlockedQueries queries;
  int32_t top_k = 0;
  Tensor blocks;  // i32 [T, top_k + 1]

  // The scores of all tokens could take gigabytes, so tokens take turns in a table of about `most_scores`.
  struct ScoreTable {
    int64_t columns;
    int64_t size;  // never falls as the tokens or the capacity rise
    int64_t rows() const { return size / columns; }
  };
  ScoreTable score_table(int64_t most_scores) const;
  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(q);
    GATEFUSE_FIELD(k_cache, Field::cache);
    queries.fields(visit);
    GATEFUSE_FIELD(top_k, Field::required);
    GATEFUSE_FIELD(blocks, Field::output);
  }
};

// Each query sees the keys of the blocks in its list, up to its own position. Only as many entries count as
// blocks have begun by then. A negative one adds no key, and one that occurs twice counts twice. All other
// keys and values are not read.
struct SparseAttention {
  static constexpr const char* name = "sparse_attention";
  Tensor q;  // floats [T, heads, size]
  Tensor k_cache;
  Tensor v_cache;  // as k_cache
  Tensor blocks;   // i32 [T, any]
  BlockedQueries queries;
  Tensor gate;  // optional floats, shaped as q: out gets the factor logistic(gate)
  Tensor out;   // floats, shaped as q
  AttentionOptions options;

  int64_t group() const { return q.shape[1] / k_cache.shape[2]; }
  int64_t most_keys() const { return blocks.columns() * queries.block_tokens; }
  void check(Checker& checker) const;

  template <class Visit>
  constexpr void fields(Visit& visit) {
    GATEFUSE_FIELD(q);
    GATEFUSE_FIELD(k_cache, Field::cache);
    GATEFUSE_FIELD(v_cache, Field::cache);
    GATEFUSE_FIELD(blocks);
    queries.fields(visit);
    GATEFUSE_FIELD(gate, Field::optional);
    options.fields(visit);
    GATEFUSE_FIELD(out, Field::output);
  }
};

}  // namespace gatefuse
