// All weights of a model. Blocks hold only ids, so that the same blocks run wherever the weights are put.
#pragma once

#include <memory>

#include "weights/moe_block.h"

namespace gatefuse::weights {

// Projections of one input, whose results lie side by side. Placing may join them.
using Projections = std::vector<Projection>;

template <class Kind>
struct Id {
  size_t index = 0;
};

struct Catalog {
  std::vector<Tensor> tensors{Tensor{}};  // the first stands for all that are left out
  std::vector<Projections> projections;
  std::vector<MoeBlock> feed_forwards;  // in the order of the layers
  size_t host_layers = 0;               // how many of the first of those stay on the host
  std::vector<std::shared_ptr<const std::vector<float>>> constants;

  Id<Tensor> add(const Tensor& tensor) { return append(tensors, tensor); }
  Id<Projections> add(const Projections& group) { return append(projections, group); }
  Id<MoeBlock> add(const MoeBlock& block) { return append(feed_forwards, block); }
  // A vector that the file does not hold.
  Id<Tensor> add_constant(std::vector<float> values) {
    const auto& own = *constants.emplace_back(std::make_shared<const std::vector<float>>(std::move(values)));
    return add(Tensor::dense(own.data(), Type::f32, {std::ssize(own)}));
  }

  const Tensor& operator[](Id<Tensor> id) const { return tensors[id.index]; }
  const Projections& operator[](Id<Projections> id) const { return projections[id.index]; }
  const MoeBlock& operator[](Id<MoeBlock> id) const { return feed_forwards[id.index]; }
  bool is_on_host(Id<MoeBlock> id) const { return id.index < host_layers; }

 private:
  template <class Kind>
  static Id<Kind> append(std::vector<Kind>& list, const Kind& entry) {
    list.push_back(entry);
    return {list.size() - 1};
  }
};

}  // namespace gatefuse::weights
