// The weights and the input of a chain of MoE blocks, from a file or made up to a shape.
#pragma once

#include "chain/shapes.h"
#include "gguf/file.h"
#include "synthetic/host_tensor.h"
#include "weights/moe_block.h"

namespace gatefuse::cli {

struct Chain {
  std::string name;
  // Host views. Made-up banks are overlapping windows of a small pool of rows: good for the reference, and
  // quick to make, but only a placed copy may be timed.
  std::vector<weights::MoeBlock> blocks;
  std::shared_ptr<const gguf::File> file;  // what the views point into: a file, or else the pools
  std::vector<HostTensor> pools;
  int first_layer = 0;  // its number in the file

  int64_t hidden_size() const { return blocks.front().weights.experts.hidden_size(); }
  std::vector<MoeWeights> weights() const;
  void check_file() const {
    if (file) file->check_unchanged();
  }
  // A file's weights are used as mapped where the device can. Made-up ones each get memory of their own.
  std::vector<weights::PlacedBlock> place(Device& device) const;
};

Chain make_chain(const Shape& shape, int64_t layers);
// Up to `most_layers` of the MoE layers of a file, from the one named or else the first.
Chain load_chain(const std::string& path, std::optional<int> first_layer, int64_t most_layers);

// Gaussian rows of unit variance. With a skew they share a direction, as a real model's tokens do, which
// offsets each expert's logits by `skew` times their spread over the tokens.
HostTensor make_input(int64_t tokens, int64_t hidden, double skew = 0);

// What a layer reads when it uses this many experts, the router and the shared expert included.
double bytes_read(const MoeWeights& weights, double experts);
double operations_per_token(const MoeWeights& weights);

}  // namespace gatefuse::cli
