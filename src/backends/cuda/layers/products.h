// Turns matmuls into stages of the layers kernel.
#pragma once

#include <optional>
#include <span>

#include "backends/cuda/layers/stages.h"
#include "backends/cuda/matmul/banks.h"

namespace gatefuse::cuda::layers {

// Whether an optional tensor is f32 without gaps, from a multiple of 16 bytes on.
bool is_plain(const Tensor& tensor);

inline const float* floats_of(const Tensor& tensor) {
  return tensor ? static_cast<const float*>(tensor.data) : nullptr;
}

// A bank [E, N, K] is routed, and comes last.
struct ProductShape {
  std::span<const Banks> banks;
  int top_k = 1;
  bool combines = false;
};

// Shares the rows out. That leaves the places in the mail, the norm, the routing and the parcels to the
// caller. Nothing if the kernel cannot serve.
std::optional<Product> product_of(const ProductShape& shape, int blocks);

int strips_of(const Product& product);  // of a block that has the most
int scratch_bytes_of(const Product& product);
// Into equal ones. A bay has room for a span of any format.
void cut_parcels(Product& product, int bay_bytes);

}  // namespace gatefuse::cuda::layers
