// Carries a step's rows from one GPU to the next, through the host's memory.
#pragma once

#include "device/streams.h"
#include "engine/stage.h"

namespace gatefuse::engine {

// A step goes round all stages before the next begins, so the memory in between is free again by then.
class Handover {
 public:
  Handover(const models::Model& model, Stage& from, Stage& to, int most_tokens);

  // The host waits, unless the second GPU can do that by itself.
  void queue(int tokens);

 private:
  // Of the values that all stages take first, which so lie at the same place in each.
  size_t value_bytes(int tokens) const;

  const models::Model& model_;
  Stage& from_;
  Stage& to_;
  StreamControl* follower_;
  Handle outward_;
  Handle inward_;  // if the second does not reach the first one's
};

}  // namespace gatefuse::engine
