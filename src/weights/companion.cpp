#include "weights/companion.h"

namespace gatefuse::weights {

Companion::Companion(const Catalog& file, const Catalog& placed, const Share& share, Device& device,
                     Device& main, void* main_stream, HostExperts* host, CacheSettings settings)
    : device_(device),
      main_(main),
      main_stream_(main_stream),
      first_layer_(static_cast<int>(share.first_layer)),
      end_layer_(static_cast<int>(share.end_layer)),
      stream_(device.create_stream()) {
  const size_t workspace_bytes =
      workspace_bytes_of(share, file, device, settings.tokens, settings.arithmetic);
  workspace_ = device.allocate(workspace_bytes);
  execution_ = {stream_.get(), workspace_.get(), workspace_bytes};
  const size_t bytes =
      settings.tokens *
      row_bytes(Type::f32, file.feed_forwards[share.first_layer].weights.experts.hidden_size());
  rows_ = device.allocate(bytes);
  outward_ = device.allocate_staging(bytes);
  homeward_ = main.allocate_staging(bytes);
  settings.may_relay = false;  // the host waits for each layer anyway
  if (share.cache) cache_.emplace(file, placed, share.cache, device, execution_, *host, settings);
}

Companion::~Companion() {
  try {
    device_.synchronize(stream_.get());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed uses no memory any more
  }
}

void Companion::run(const MoeLayer& layer) {
  const auto bytes = static_cast<size_t>(layer.x.bytes());
  main_.download(outward_.get(), layer.x.data, bytes, main_stream_);
  const Copy there{rows_.get(), outward_.get(), bytes};
  device_.queue_copies(Direction::upload, {&there, 1}, stream_.get());
  MoeLayer moved = layer;
  moved.x.data = moved.out.data = rows_.get();
  moved.settled = true;
  if (cache_ && cache_->holds(layer.index)) {
    cache_->run(moved);
  } else {
    device_.run(moved, execution_);
  }
  device_.download(homeward_.get(), rows_.get(), bytes, stream_.get());
  const Copy back{layer.out.data, homeward_.get(), bytes};
  main_.queue_copies(Direction::upload, {&back, 1}, main_stream_);
}

}  // namespace gatefuse::weights
