#include "engine/stage.h"

namespace gatefuse::engine {

Stage::Stage(const models::Model& model, const Setup& setup, const Share& share, Device& device,
             weights::HostExperts* host, bool may_pin, const weights::Progress& progress)
    : share_(share),
      device_(device),
      arithmetic_(setup.arithmetic),
      weights_(weights::place(weights_of(share, model), share.placement, device, progress)),
      buffers_(model, setup, share, state_allocator(), work_allocator()),
      stream_(device.create_stream()),
      execution_{stream_.get(), buffers_.scratch, share.scratch_bytes},
      uploads_(device, stream_.get()) {
  if (share.placement.needs_host()) {
    host_layers_.emplace(weights_of(share, model), weights_, share.placement, device, execution_, host,
                         setup.threads,
                         weights::CacheSettings{setup.chunk_tokens, setup.arithmetic, may_pin});
  }
  if (!weights_.host_tables.empty())
    host_lookups_.emplace(weights_, device, stream(), setup.chunk_tokens, setup.threads);
  const Tensor& counters = buffers_.state.counters();
  uploads_.add(counters.data, std::vector<int32_t>(counters.columns()));
  uploads_.flush();
}

Allocate Stage::state_allocator() {
  return [this](size_t bytes) { return memory_.emplace_back(device_.reserve(bytes)).get(); };
}

Allocate Stage::work_allocator() {
  return [this](size_t bytes) { return memory_.emplace_back(device_.allocate(bytes)).get(); };
}

blocks::Pass Stage::pass_of(program::Program& program, const StepShape& shape) const {
  Packer packer(buffers_.arguments);
  return {program,        weights_,
          buffers_.state, Step::of_shape(shape).pack(packer),
          arithmetic_,    blocks::head_type_for(device_.info(), arithmetic_, shape.tokens)};
}

void Stage::compile(const std::vector<program::Segment>& segments, bool records, Parts& parts) {
  for (const program::Segment& segment : segments) {
    if (records && !segment.operations.empty()) {
      parts.push_back(device_.record(segment.operations, execution_));
    } else {
      for (const Operation& operation : segment.operations)
        parts.emplace_back([this, operation] { device_.run(operation, execution_); });
    }
    if (const std::optional<MoeLayer> layer = segment.on_host) {
      if (!host_layers_) fail(Status::internal, "a layer is on the host, though none was placed there");
      parts.emplace_back([&host = *host_layers_, own = *layer] { host.run(own); });
    }
    if (const std::optional<program::Lookup> lookup = segment.lookup)
      parts.emplace_back([this, own = *lookup] { host_lookups_.value().run(own); });
  }
}

void Stage::begin_step(const state::Changes& changes, const Packer& packed) {
  if (host_layers_) host_layers_->begin_step();
  buffers_.state.apply(changes, device_, stream(), uploads_);
  uploads_.add(buffers_.arguments, packed.bytes());
  uploads_.flush();
}

void Stage::check() {
  if (host_layers_) host_layers_->check();
}

void Stage::finish() noexcept {
  try {
    device_.synchronize(stream());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed uses no memory any more
  }
}

}  // namespace gatefuse::engine
