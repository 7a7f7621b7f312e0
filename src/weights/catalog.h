// All weights of a model. Blocks hold only ids, so that the same blocks run wherever the weights are put.
#pragma once

#include <algorithm>
#include <memory>
#include <set>

#include "weights/moe_block.h"

namespace gatefuse::weights {

// Projections of one input, whose results lie side by side. Placing may join them.
using Projections = std::vector<Projection>;

template <class Kind>
struct Id {
  size_t index = 0;
};

// It stays in its file whatever the device, and takes no memory but for the pages that are read.
struct HostTable {
  Tensor rows;
  int64_t rows_a_token = 0;
};

// What a cached layer needs to stay within its step's recording.
struct RelayAccess {
  const Relay* relay = nullptr;
  int32_t* places = nullptr;
  int most_tokens = 0;
};

// Where a feed-forward block lies.
enum class Home {
  device,
  cache,  // its experts come and go
  host,
};

// Some of a catalog's weights, by the indices of their ids.
struct Selection {
  std::set<size_t> tensors;
  std::set<size_t> projections;
  std::set<size_t> feed_forwards;
};

struct Catalog {
  std::vector<Tensor> tensors{Tensor{}};  // the first stands for all that are left out
  std::vector<Projections> projections;
  std::vector<MoeBlock> feed_forwards;  // in the order of the layers
  size_t first_feed_forward = 0;        // the id of the first, where another GPU has the earlier layers
  size_t draft_feed_forwards = 0;  // how many of the last are a drafter's, which stay whole on the device
  std::vector<Home> homes;         // of those, once they are placed
  RelayAccess relay;
  std::vector<HostTable> host_tables;
  std::vector<std::shared_ptr<std::vector<std::byte>>> derived;  // the memory of weights that no file holds
  Selection* asked = nullptr;  // if given, it gets the ids that are asked for

  Id<Tensor> add(const Tensor& tensor) { return append(tensors, tensor); }
  Id<Projections> add(const Projections& group) { return append(projections, group); }
  Id<MoeBlock> add(const MoeBlock& block) { return append(feed_forwards, block); }
  // Zeros for the caller to fill, which last as long as any copy of the catalog.
  Tensor allocate(Type type, std::span<const int64_t> shape) {
    Tensor tensor = Tensor::dense(nullptr, type, shape);
    tensor.data = derived.emplace_back(std::make_shared<std::vector<std::byte>>(tensor.bytes()))->data();
    return tensor;
  }
  Id<Tensor> add_constant(std::span<const float> values) {
    const Tensor tensor = allocate(Type::f32, std::array{static_cast<int64_t>(values.size())});
    std::ranges::copy(values, static_cast<float*>(tensor.data));
    return add(tensor);
  }
  Id<Tensor> add_constant(float value, int64_t count = 1) {
    return add_constant(std::vector<float>(count, value));
  }

  const Tensor& operator[](Id<Tensor> id) const {
    if (asked != nullptr) asked->tensors.insert(id.index);
    return tensors[id.index];
  }
  const Projections& operator[](Id<Projections> id) const {
    if (asked != nullptr) asked->projections.insert(id.index);
    return projections[id.index];
  }
  const MoeBlock& operator[](Id<MoeBlock> id) const {
    if (asked != nullptr) asked->feed_forwards.insert(id.index);
    return feed_forwards[index_of(id)];
  }
  size_t index_of(Id<MoeBlock> id) const { return id.index - first_feed_forward; }
  Home home_of(Id<MoeBlock> id) const { return homes.empty() ? Home::device : homes[index_of(id)]; }

 private:
  template <class Kind>
  static Id<Kind> append(std::vector<Kind>& list, const Kind& entry) {
    list.push_back(entry);
    return {list.size() - 1};
  }
};

}  // namespace gatefuse::weights
