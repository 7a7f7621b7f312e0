#include "weights/cpu_layers.h"

#include "backends/devices.h"

namespace gatefuse::weights {

CpuLayers::CpuLayers(const Catalog& catalog, const Placement& placement, Device& device,
                     const Execution& execution, int tokens, int threads, Arithmetic arithmetic)
    : device_(device), execution_(execution), cpu_(open_device("cpu", {threads})) {
  const Tensor x = Tensor::dense(nullptr, Type::f32,
                                 {tokens, catalog.feed_forwards.front().weights.experts.hidden_size()});
  for (const MoeBlock& block : std::span(catalog.feed_forwards).first(placement.host_layers))
    workspace_bytes_ = std::max(workspace_bytes_, cpu_->plan(block.block(x, x, arithmetic)).workspace_bytes);
  workspace_ = cpu_->allocate(workspace_bytes_);
  staging_ = device.allocate_staging(x.bytes());
  if (placement.visit_bytes != 0) visits_.emplace(device, placement.visit_bytes, threads);
}

void CpuLayers::run(const MoeLayer& layer) {
  MoeLayer moved = layer;
  const MoeBlock block{layer.weights, layer.norm_weight};
  if (visits_ && layer.x.shape[0] >= fewest_visit_tokens(block, cpu_->info().threads)) {
    const MoeBlock visitor = visits_->bring(block, execution_.stream);
    moved.weights = visitor.weights;
    moved.norm_weight = visitor.norm_weight;
    return device_.run(moved, execution_);
  }
  moved.x.data = moved.out.data = staging_.get();
  device_.download(staging_.get(), layer.x.data, layer.x.bytes(), execution_.stream);
  cpu_->run(moved, {nullptr, workspace_.get(), workspace_bytes_});
  device_.upload(layer.out.data, staging_.get(), layer.out.bytes(), execution_.stream);
}

}  // namespace gatefuse::weights
