#include "rows/workloads.h"

#include <cmath>

#include "synthetic/random.h"

namespace gatefuse::cli {
namespace {

using Role = Workload::Role;
using Views = std::span<const Tensor>;

constexpr int64_t distinct_tokens = 61;

class Maker {
 public:
  explicit Maker(Type type) : type_(type) {}

  // Each gives the array's place in the views.
  size_t input(std::initializer_list<int64_t> shape, bool written = false) {
    return add({synthetic::gaussian(type_, shape, random_), Role::tokens, written});
  }
  size_t output(std::initializer_list<int64_t> shape) {
    return add({HostTensor(type_, shape), Role::tokens, true});
  }
  size_t constant(std::initializer_list<int64_t> shape, float mean = 0) {
    return add({synthetic::gaussian(Type::f32, shape, random_, 0.2F, mean)});
  }
  size_t indices(Role role) { return add({HostTensor(Type::i32, {distinct_tokens}), role}); }

  // Other weights, applied in place run after run, would drive most of a head to zero.
  size_t signs(int64_t size) {
    const HostTensor values(Type::f32, {size});
    for (float& value : std::span(values.data<float>(), size)) value = random_.below(2) == 0 ? 1 : -1;
    return add({values});
  }

  // [T, 2, pairs]: a token's cosines, and then its sines.
  size_t angles(int64_t pairs) {
    const HostTensor table(Type::f32, {distinct_tokens, 2, pairs});
    for (int64_t token = 0; token < distinct_tokens; ++token) {
      float* cos = table.data<float>() + token * 2 * pairs;
      for (int64_t pair = 0; pair < pairs; ++pair) {
        const auto angle = static_cast<float>(7 * random_.uniform());
        cos[pair] = std::cos(angle);
        cos[pairs + pair] = std::sin(angle);
      }
    }
    return add({table, Role::tokens});
  }

  size_t panel(const BlockShape& shape, bool written) {
    return shape.stack == Stack::vision
               ? input({distinct_tokens, shape.heads, 3 * shape.head_size}, written)
               : input({distinct_tokens, shape.heads + 2 * shape.kv_heads, shape.head_size}, written);
  }

  Workload finish(int64_t token_values, std::function<Operation(Views)> call, bool exact = false) {
    return {std::move(arrays_), std::move(call), row_bytes(type_, token_values), exact};
  }

 private:
  size_t add(Workload::Array array) {
    arrays_.push_back(std::move(array));
    return arrays_.size() - 1;
  }

  Type type_;
  synthetic::Random random_{1};
  std::vector<Workload::Array> arrays_;
};

// q (0), k (1) or v (2) of Maker::panel.
Tensor part_of(const BlockShape& shape, const Tensor& panel, int part) {
  if (shape.stack == Stack::vision) return panel.slice(2, part * shape.head_size, shape.head_size);
  return part == 0 ? panel.slice(1, 0, shape.heads)
                   : panel.slice(1, shape.heads + (part - 1) * shape.kv_heads, shape.kv_heads);
}

}  // namespace

std::span<const BlockShape> block_shapes() {
  static constexpr BlockShape shapes[] = {
      {"minimax-h3", Stack::diffusion, 5376, 56, 56, 128, 48, 14336},
      {"minimax-h3-vit", Stack::vision, 2048, 32, 32, 64, 24, 8192},
      {"moss-image", Stack::diffusion, 3072, 24, 24, 128, 64, 8192, ActivationKind::situ, true},
      {"qwen3-30b-a3b", Stack::language, 2048, 32, 4, 128, 64, 6144},  // the ffn of a token's eight experts
  };
  return shapes;
}

Workload residual_norm_workload(const BlockShape& shape, Type type) {
  Maker maker(type);
  const size_t x = maker.input({distinct_tokens, shape.hidden}, true);
  const size_t y = maker.input({distinct_tokens, shape.hidden});
  const size_t out = maker.output({distinct_tokens, shape.hidden});
  const size_t weight = maker.constant({shape.hidden}, 1);
  const size_t tables = maker.constant({Workload::table_rows, 6, shape.hidden});
  const size_t rows = maker.indices(Role::segments);
  return maker.finish(4 * shape.hidden, [=](Views views) {
    ResidualNorm call{views[x], views[y], views[out], views[weight]};
    if (shape.stack == Stack::diffusion) {
      call.rows = views[rows];
      call.gate = views[tables].select(1, 2);
      call.shift = views[tables].select(1, 3);
      call.scale = views[tables].select(1, 4);
    } else if (shape.stack == Stack::vision) {
      call.bias = views[tables].select(0, 0).select(0, 0);
      call.layer_scale = views[tables].select(0, 0).select(0, 1);
    }
    return call;
  });
}

Workload qk_norm_rope_workload(const BlockShape& shape, Type type) {
  Maker maker(type);
  const bool biased = shape.stack == Stack::vision;
  const size_t panel = maker.panel(shape, true);
  const size_t angles = maker.angles(shape.pairs);
  const size_t q_weight = maker.signs(shape.head_size);
  const size_t k_weight = maker.signs(shape.head_size);
  const size_t biases = maker.constant({3, shape.heads, shape.head_size});
  return maker.finish(2 * (shape.heads + (biased ? 2 : 1) * shape.kv_heads) * shape.head_size,
                      [=](Views views) {
                        QkNormRope call{part_of(shape, views[panel], 0), part_of(shape, views[panel], 1),
                                        part_of(shape, views[panel], 2), views[angles].select(1, 0),
                                        views[angles].select(1, 1)};
                        if (biased) {
                          call.q_bias = views[biases].select(0, 0);
                          call.k_bias = views[biases].select(0, 1);
                          call.v_bias = views[biases].select(0, 2);
                        } else {
                          call.q_weight = views[q_weight];
                          call.k_weight = views[k_weight];
                        }
                        return call;
                      });
}

Workload gated_activation_workload(const BlockShape& shape, Type type) {
  Maker maker(type);
  const size_t panel = maker.input({distinct_tokens, 2, shape.ffn});
  const size_t out = maker.output({distinct_tokens, shape.ffn});
  const size_t biases = maker.constant({2, shape.ffn});
  return maker.finish(3 * shape.ffn, [=](Views views) {
    GatedActivation call{.gate = views[panel].select(1, shape.up_first ? 1 : 0),
                         .up = views[panel].select(1, shape.up_first ? 0 : 1),
                         .out = views[out],
                         .activation = {shape.activation}};
    if (shape.stack == Stack::vision) {
      call.gate_bias = views[biases].select(0, 0);
      call.up_bias = views[biases].select(0, 1);
    }
    return call;
  });
}

Workload split_qkv_workload(const BlockShape& shape, Type type) {
  Maker maker(type);
  const int64_t width = (shape.heads + 2 * shape.kv_heads) * shape.head_size;
  const size_t qkv = maker.input({distinct_tokens, width});
  const size_t q = maker.output({distinct_tokens, shape.heads * shape.head_size});
  const size_t k = maker.output({distinct_tokens, shape.kv_heads * shape.head_size});
  const size_t v = maker.output({distinct_tokens, shape.kv_heads * shape.head_size});
  const auto call = [=](Views views) { return SplitQkv{views[qkv], views[q], views[k], views[v]}; };
  return maker.finish(2 * width, call, true);
}

// One sequence fills its slot.
Workload kv_append_workload(const BlockShape& shape, Type type) {
  Maker maker(type);
  const size_t panel = maker.panel(shape, false);
  const size_t keys = maker.output({distinct_tokens, shape.kv_heads, shape.head_size});
  const size_t values = maker.output({distinct_tokens, shape.kv_heads, shape.head_size});
  const size_t slots = maker.indices(Role::tokens);
  const size_t positions = maker.indices(Role::positions);
  const auto call = [=](Views views) {
    return KvAppend{views[keys].repeat(0, 1),
                    views[values].repeat(0, 1),
                    part_of(shape, views[panel], 1),
                    part_of(shape, views[panel], 2),
                    views[slots],
                    views[positions]};
  };
  return maker.finish(4 * shape.kv_heads * shape.head_size, call, true);
}

}  // namespace gatefuse::cli
