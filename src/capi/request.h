// A gf_request as the engine takes it.
#pragma once

#include <memory>
#include <mutex>

#include "engine/request.h"
#include "gatefuse/engine.h"

namespace gatefuse::capi {

// The caller's mask function. The engine may hold it for a step longer than the caller keeps its data alive.
class MaskCall {
 public:
  explicit MaskCall(const gf_request& request) : function_(request.mask), user_(request.user) {}

  void run(std::span<const int32_t> answer, std::span<uint32_t> mask);
  // Waits for a call that is under way, and makes later ones fail.
  void revoke();

 private:
  std::mutex mutex_;
  decltype(gf_request::mask) function_;
  void* user_;
};

// `mask` may be null.
engine::Request request_of(const gf_request& given, const std::shared_ptr<MaskCall>& mask);

}  // namespace gatefuse::capi
