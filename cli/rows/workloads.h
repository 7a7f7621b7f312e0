// The row-wise operators as real models call them.
#pragma once

#include <functional>

#include "ops/operation.h"
#include "synthetic/host_tensor.h"

namespace gatefuse::cli {

enum class Stack {
  diffusion,  // gated residuals and modulated norms; weighted q and k norms; a panel [Q | K | V]
  vision,     // biases and layer scales; a panel of [q k v] triples
  language,   // plain residuals; weighted q and k norms; a panel [Q | K | V]
};

struct BlockShape {
  const char* name;
  Stack stack;
  int64_t hidden, heads, kv_heads, head_size, pairs, ffn;
  ActivationKind activation = ActivationKind::swiglu;
  bool up_first = false;
};

// The default is the first.
std::span<const BlockShape> block_shapes();

struct Workload {
  enum class Role {
    constant,
    tokens,     // its entries repeat to make up any number of tokens
    segments,   // I32: the tokens fall into runs that take the rows of a table in turn
    positions,  // I32: each token's own number
  };
  struct Array {
    HostTensor content;
    Role role = Role::constant;
    bool written = false;
  };
  static constexpr int64_t table_rows = 3;

  std::vector<Array> arrays;
  std::function<Operation(std::span<const Tensor>)> call;  // on a view for each array
  int64_t token_bytes = 0;  // of the activations read and written; weights and tables do not count
  bool exact = false;
};

Workload residual_norm_workload(const BlockShape& shape, Type type);
Workload qk_norm_rope_workload(const BlockShape& shape, Type type);
Workload gated_activation_workload(const BlockShape& shape, Type type);
Workload split_qkv_workload(const BlockShape& shape, Type type);
Workload kv_append_workload(const BlockShape& shape, Type type);

}  // namespace gatefuse::cli
