// The device memory of a model that runs, apart from its weights.
#pragma once

#include "engine/sampler.h"
#include "models/model.h"

namespace gatefuse::engine {

struct Buffers {
  static constexpr size_t draft_bytes = sizeof(int32_t) * most_round_tokens;

  using Allocate = state::Memory::Allocate;
  // Planning gives functions that only count. The model must outlive it.
  Buffers(const models::Model& model, const Setup& setup, const Allocate& for_state, const Allocate& for_work)
      : state(model.state, setup, for_state),
        sampler(setup, model.vocabulary(), for_state),
        activations(for_work(setup.activation_bytes)),
        workspace(for_work(setup.workspace_bytes)),
        arguments(for_work(Packer::most_bytes(setup.chunk_tokens))),
        draws(for_work(Draws::most_bytes(setup.chunk_tokens))),
        drafts(for_work(draft_bytes)),
        logits(Tensor::dense(nullptr, Type::f32, {setup.logit_rows(), model.vocabulary()})) {
    logits.data = for_work(logits.bytes());
  }

  state::Memory state;
  Sampler sampler;
  void* activations;
  void* workspace;
  void* arguments;  // what a Packer has packed
  void* draws;
  void* drafts;
  Tensor logits;
};

}  // namespace gatefuse::engine
