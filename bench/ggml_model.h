// A chain's weights in ggml's memory. It uses only ggml's registry, so it runs on any build of the library.
#pragma once

#include <ggml-cpp.h>

#include "chain/chain.h"

namespace gatefuse::bench {

// Null where the block has no such tensor.
struct GgmlBlock {
  const weights::MoeBlock* source;
  ggml_tensor* norm_weight;
  ggml_tensor* router;
  ggml_tensor* router_bias;
  ggml_tensor* selection_bias;
  ggml_tensor* gate;
  ggml_tensor* up;
  ggml_tensor* down;
  ggml_tensor* gate_bias;
  ggml_tensor* up_bias;
  ggml_tensor* down_bias;
  ggml_tensor* shared_gate;
  ggml_tensor* shared_up;
  ggml_tensor* shared_down;
  ggml_tensor* shared_router;
};

// ggml's device for the same hardware as ours. Throws if this ggml has none.
ggml_backend_dev_t find_ggml_device(const DeviceInfo& ours);
// Holds descriptions only, for this many tensors and one graph of as many nodes.
ggml_context_ptr make_context(size_t tensors);

class GgmlModel {
 public:
  // With `repack`, each matrix goes into the device's special layout if it has one, as in llama.cpp.
  GgmlModel(const cli::Chain& chain, ggml_backend_dev_t device, int threads, bool repack);

  bool repacked() const { return repacked_; }
  std::span<const GgmlBlock> blocks() const { return blocks_; }
  // The device's, then the CPU's if that is another: the scheduler wants one last.
  std::vector<ggml_backend_t> backends() const;

 private:
  ggml_tensor* copy(const Tensor& source);
  ggml_backend_buffer_type_t buffer_type(ggml_tensor* weight) const;

  ggml_backend_dev_t device_;
  std::vector<ggml_backend_ptr> backends_;
  std::vector<ggml_backend_buffer_type_t> special_layouts_;
  bool repacked_ = false;
  bool huge_pages_;  // as our made-up weights get, so that the kernels are compared and not the allocators
  ggml_context_ptr context_;
  std::vector<ggml_backend_buffer_ptr> buffers_;
  std::vector<GgmlBlock> blocks_;
};

}  // namespace gatefuse::bench
