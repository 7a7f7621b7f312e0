// Drafts without weights: it finds the text's last tokens earlier in the text, and guesses that the same will
// follow.
#pragma once

#include <array>

#include "engine/drafter.h"

namespace gatefuse::engine {

// It compares each token of the answer with what it would have guessed, so it learns its chances at no cost.
class LookupDrafter final : public Drafter {
 public:
  explicit LookupDrafter(int prompt_length) : prompt_length_(prompt_length) {}

  Draft propose(std::span<const int32_t> text, int most) override;

 private:
  void read_last(std::span<const int32_t> text);
  void search(std::span<const int32_t> text);
  Tally& tally_of(int length);

  int prompt_length_;
  // A place is the count of tokens before it, and 0 ends a list. For each hash of the two tokens before a
  // place, the latest place; and for each place, the one before with that hash.
  std::vector<int32_t> latest_;
  std::vector<int32_t> earlier_{0};

  int source_ = 0;  // the place whose token is the guess
  int length_ = 0;  // of the match before it; 0 if there is no guess
  int lost_ = 0;    // where the last long match ended
  // For matches of 1, 2, 3, and from 4, 8 and 16 tokens on.
  std::array<Tally, 6> tallies_{{{0.3, 3}, {0.3, 3}, {0.45, 3}, {0.7, 3}, {0.85, 3}, {0.93, 3}}};
};

}  // namespace gatefuse::engine
