// Brings a request's masks from a thread of the caller's, so that the engine's thread never runs a grammar.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace gatefuse::engine {

// The two sides take turns: a mask, the token that was drawn under it, the next mask.
class Guide {
 public:
  using Clock = std::chrono::steady_clock;

  // For the caller. Gives a mask as a Masker would, and waits for its token. There is none once it is closed.
  std::optional<int32_t> exchange(std::vector<uint32_t> mask);
  // A request that needs another mask fails with this reason.
  void close(const std::string& reason);

  // For the engine's thread.
  void note(int32_t token);
  bool is_ready() const;
  Clock::duration usual_delay() const;  // from a token to the next mask
  // Waits for the mask, or leaves the words as they are once the request is cancelled.
  void read(std::span<uint32_t> words, const std::atomic<bool>& cancelled) const;

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::optional<std::vector<uint32_t>> mask_;
  std::optional<std::string> closing_reason_;
  int32_t token_ = 0;
  std::optional<Clock::time_point> token_time_;
  Clock::duration usual_delay_{};
};

}  // namespace gatefuse::engine
