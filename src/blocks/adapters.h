// The side products of a LoRA adapter, which blocks add to their projections. The weights stay as they are.
#pragma once

#include "blocks/block.h"

namespace gatefuse::blocks {

// It adds up (down x) to some rows of one of the file's matrices. Both are f16.
struct Lora {
  std::string label;  // what the adapter calls its target, ready for a message
  std::string weight;
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t rank = 0;
  std::vector<uint16_t> down;  // [rank, K]
  std::vector<uint16_t> up;    // [rows, rank]
};

struct SideProduct {
  weights::Id<Tensor> down;
  weights::Id<Tensor> up;

  // For the rows from `first` on.
  Adapter in(const Pass& pass, int64_t first = 0) const {
    const Tensor& all = pass.weights[up];
    return {pass.weights[down], all ? all.slice(0, first, all.rows() - first) : all};
  }
};

class Adapters {
 public:
  // Refuses products that do not fit their matrices. They must outlive this object.
  Adapters(const gguf::File& file, weights::Catalog& catalog, std::span<const Lora> products);

  // Joins all that belong to these views of the file. Where there are none, it adds nothing.
  SideProduct beside(const weights::Projections& projections);
  bool touches(const weights::Projections& projections) const;
  // Tells that a block has a copy of these rows of the file, which then counts as they do.
  void follow(const Tensor& rows, const Tensor& copy);
  // For a block that applies it by itself, to a matrix that the file may hold in another form. Or null.
  const Lora* take(const std::string& weight, int64_t rows, int64_t columns);
  // Refuses a product that no block has asked for.
  void refuse_unapplied() const;

 private:
  // Rows in memory that a product adds to, and which of its own rows is the first.
  struct Place {
    Tensor rows;
    int64_t first = 0;
  };
  struct Target {
    const Lora* product;
    std::vector<Place> places;
    bool is_applied = false;
  };

  weights::Catalog& catalog_;
  std::vector<Target> targets_;
};

}  // namespace gatefuse::blocks
