// The sizes of real models, with the types that their most popular files hold.
#pragma once

#include <span>
#include <string_view>

#include "base/type.h"

namespace gatefuse::cli {

struct ModelShape {
  struct Attention {
    int64_t heads = 0;
    int64_t kv_heads = 0;
    int64_t size = 0;
    int64_t rotated = 0;  // of a head's values; 0 is all
    int64_t window = 0;
    bool gated = false;
    bool sinks = false;  // in place of the heads' norms
  };
  struct Delta {
    int64_t key_heads = 0;
    int64_t heads = 0;  // 0 if every layer has attention
    int64_t size = 0;
  };
  struct FeedForward {
    int64_t size = 0;
    int64_t experts = 0;  // 0 if it is dense
    int64_t top_k = 0;
    int64_t shared_size = 0;
    const char* norm = "post_attention_norm";
  };

  const char* name = "";
  const char* architecture = "";
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t vocabulary = 0;
  int64_t context = 0;
  Attention attention;
  Delta delta;
  FeedForward feed_forward;
  bool biases = false;  // on attention, the router and the experts
  // Of a matrix, which is named without "blk.N." and ".weight".
  Type (*type_of)(std::string_view matrix, int64_t layer) = nullptr;
};

// The default is the first.
std::span<const ModelShape> model_shapes();
const ModelShape& find_model_shape(std::string_view name);

}  // namespace gatefuse::cli
