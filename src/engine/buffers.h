// The device memory of a model that runs, apart from its weights.
#pragma once

#include "engine/sampler.h"
#include "models/model.h"

namespace gatefuse::engine {

// Planning gives functions that only count.
using Allocate = state::Memory::Allocate;

inline const weights::Catalog& weights_of(const Share& share, const models::Model& model) {
  return share.portion ? share.portion->weights : model.weights;
}

// What each device needs for its layers. The model must outlive it.
struct LayerBuffers {
  LayerBuffers(const models::Model& model, const Setup& setup, const Share& share, const Allocate& for_state,
               const Allocate& for_work)
      : state(model.state, setup, for_state,
              share.portion ? share.portion->parts_elsewhere : std::set<size_t>()),
        scratch(for_work(share.scratch_bytes)),
        arguments(for_work(Packer::most_bytes(setup.chunk_tokens))) {}

  state::Memory state;
  void* scratch;
  void* arguments;  // what a Packer has packed
};

// What the device with the head needs besides.
struct Buffers {
  static constexpr size_t draft_bytes = sizeof(int32_t) * most_round_tokens;

  Buffers(const models::Model& model, const Setup& setup, const Allocate& for_state, const Allocate& for_work)
      : sampler(setup, model.vocabulary(), for_state),
        draws(for_work(Draws::most_bytes(setup.chunk_tokens))),
        drafts(for_work(draft_bytes)),
        logits(Tensor::dense(nullptr, Type::f32, {setup.logit_rows(), model.vocabulary()})) {
    logits.data = for_work(logits.bytes());
  }

  Sampler sampler;
  void* draws;
  void* drafts;
  Tensor logits;
};

}  // namespace gatefuse::engine
