// Several residual streams in place of one (hyper-connections). Each part of a layer reads a gated mean of
// the normalized streams, and adds its own share of the result to each.
#pragma once

#include "blocks/block.h"

namespace gatefuse::blocks {

// A token's row is [normalized streams | streams]. Before the first layer and after the last, its first
// columns are the plain part, which serves the embedding and the head.
//
// One operator updates the streams and normalizes them, so each block leaves them normalized for the next,
// and is given that one's weight. They are also divided by their count, as all who read them need.
class Streams {
 public:
  explicit Streams(const Layer& whole);

  int64_t count() const { return count_; }
  int64_t width() const { return count_ * hidden_; }
  int64_t columns() const { return 2 * width() - hidden_; }  // after the plain part
  weights::Id<Tensor> read_norm(Layer& layer, const std::string& name) const;

  Tensor plain(const Tensor& x) const { return x.slice(1, 0, hidden_); }
  Tensor raw(const Tensor& x) const { return x.slice(1, width(), width()); }
  Tensor normalized(const Tensor& x) const { return x.slice(1, 0, width()); }
  Tensor apart(const Tensor& rows) const;  // [T, count, hidden] of [T, width]

  // A call that normalizes `rows` into `out`, and does not divide them.
  StreamNorm norm(const Pass& pass, const Tensor& rows, weights::Id<Tensor> weight, const Tensor& out) const;
  // The call with which a block ends.
  StreamNorm hand_on(const Pass& pass, const Tensor& x, weights::Id<Tensor> next_norm) const;

 private:
  int64_t count_;
  int64_t hidden_;
  float eps_;
};

// Makes each stream a copy of the plain part.
BlockPointer spread_streams(const Streams& streams, weights::Id<Tensor> next_norm);
// For streams that an MTP head has filled.
BlockPointer normalize_streams(const Streams& streams, weights::Id<Tensor> next_norm);
// Runs a bare block between the connections whose tensors start with `name`.
BlockPointer connect_streams(Layer& layer, const Streams& streams, const std::string& name,
                             BlockPointer inner, weights::Id<Tensor> next_norm);
// Puts their gated mean into the plain part.
BlockPointer merge_streams(Layer& whole, const Streams& streams, const std::string& name);

}  // namespace gatefuse::blocks
