// Whoever guesses the next tokens of one request, so that a step can check several at once.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace gatefuse::engine {

// A round is a step that checks drafts.
inline constexpr int most_drafts = 15;  // of one request in a round
inline constexpr int most_round_requests = 32;
inline constexpr int most_round_tokens = 64;

struct Draft {
  std::vector<double> chances;  // for each token, that it and all before it are right
  std::vector<int32_t> tokens;  // none, if they lie on the device

  int size() const { return static_cast<int>(chances.size()); }
};

// It is called on the engine's thread.
class Drafter {
 public:
  Drafter() = default;
  Drafter(const Drafter&) = delete;
  Drafter& operator=(const Drafter&) = delete;
  virtual ~Drafter() = default;

  // Up to `most` tokens to follow the prompt and the answer so far. The text of the call before starts this
  // one's.
  virtual Draft propose(std::span<const int32_t> text, int most) = 0;
};

// How often guesses of one kind were right of late.
class Tally {
 public:
  Tally(double first_chance, double weight) : hits_(first_chance * weight), trials_(weight) {}

  double chance() const { return hits_ / trials_; }
  void note(bool was_right) {
    hits_ = kept * hits_ + (was_right ? 1 : 0);
    trials_ = kept * trials_ + 1;
  }

 private:
  static constexpr double kept = 0.95;

  double hits_;
  double trials_;
};

}  // namespace gatefuse::engine
