#include "decoder/allocation_limit.h"

namespace gatefuse::decoder {

void check_allocation_limit(const Model& model, const Capacity& capacity, const Placement& placement,
                            size_t workspace_bytes, const DeviceInfo& device) {
  const auto require = [&](size_t bytes, const char* what, const char* remedy) {
    if (bytes <= device.largest_allocation) return;
    fail(Status::out_of_memory, what, " needs ", bytes, " bytes in one piece, and the driver of ",
         device.name, " allows ", device.largest_allocation, "; ", remedy);
  };
  const auto require_matrix = [&](const Tensor& matrix) {
    require(matrix.bytes(), "a matrix of the model", "take a smaller quantization, or another --device");
  };
  require_matrix(model.embedding);
  require_matrix(model.output);
  for (const Layer& layer : std::span(model.layers).subspan(placement.host_layers)) {
    model::MoeBlock block = layer.block;
    // The copy is dropped, so any address will do.
    for (const model::Transfer& piece : model::relocate(block, [&](size_t) { return model.embedding.at(); }))
      require(piece.bytes, "a bank of experts", "keep them on the CPU with --cpu-experts all");
  }
  const auto require_buffer = [&](size_t bytes) {
    require(bytes, "the cache or the working memory", "take a smaller --context, or fewer sequences");
    return nullptr;
  };
  const Buffers buffers(model, capacity, require_buffer);
  require_buffer(workspace_bytes);
}

}  // namespace gatefuse::decoder
