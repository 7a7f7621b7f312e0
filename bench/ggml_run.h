// Blocks as one ggml graph. Its operations, their order and the scheduler are those that llama.cpp uses,
// because ggml fuses only the patterns that it knows.
#pragma once

#include "ggml_model.h"

namespace gatefuse::bench {

class GgmlRun {
 public:
  // `keep_ids` adds a copy of the last block's choices, so leave it out of a timed graph.
  GgmlRun(const GgmlModel& model, std::span<const GgmlBlock> blocks, HostTensor input, bool keep_ids = false);

  // Uploads the input, then gives the wall time of the graph.
  double time_once();
  HostTensor output() const;
  HostTensor ids() const;

 private:
  HostTensor input_;
  ggml_context_ptr context_;
  ggml_backend_buffer_ptr input_buffer_;
  ggml_backend_sched_ptr scheduler_;
  ggml_cgraph* graph_ = nullptr;
  ggml_tensor* x_ = nullptr;
  ggml_tensor* out_ = nullptr;
  ggml_tensor* ids_ = nullptr;
};

}  // namespace gatefuse::bench
