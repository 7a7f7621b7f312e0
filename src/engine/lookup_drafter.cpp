#include "engine/lookup_drafter.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace gatefuse::engine {
namespace {

constexpr int hash_bits = 14;
constexpr int long_match = 8;
// These three bound the work for a token, whatever the text.
constexpr int longest_match = 32;
constexpr int most_places = 64;
constexpr int longest_edit = 12;

uint32_t hash_of_end(std::span<const int32_t> text) {
  const auto last = static_cast<uint32_t>(text.back());
  const auto before = static_cast<uint32_t>(text[text.size() - 2]);
  return (before * 0x85EBCA6BU + last) * 0x9E3779B1U >> (32 - hash_bits);
}

int match_before(std::span<const int32_t> text, int place) {
  int length = 0;
  while (length < std::min(place, longest_match) &&
         text[place - 1 - length] == text[text.size() - 1 - length])
    ++length;
  return length;
}

}  // namespace

Tally& LookupDrafter::tally_of(int length) {
  return tallies_.at(length < 4 ? length - 1
                                : std::min<size_t>(std::bit_width(static_cast<unsigned>(length)), 5));
}

void LookupDrafter::search(std::span<const int32_t> text) {
  // Of two equal matches, the one near the last is likelier to be where a copy goes on.
  const auto consider = [&](int place, int shortest) {
    const int length = match_before(text, place);
    const bool is_nearer = lost_ != 0 && std::abs(place - lost_) < std::abs(source_ - lost_);
    if (length < shortest || length < length_ || (length == length_ && !is_nearer)) return;
    source_ = place;
    length_ = length;
  };
  // After an edit, one token is enough to take a copy up again.
  const int end = std::min(lost_ + longest_edit, static_cast<int>(text.size()));
  for (int place = lost_ + 1; lost_ != 0 && place < end; ++place) consider(place, 1);
  int place = latest_[hash_of_end(text)];
  for (int count = 0; place != 0 && count < most_places; ++count, place = earlier_[place]) consider(place, 2);
}

void LookupDrafter::read_last(std::span<const int32_t> text) {
  if (length_ != 0) {
    const bool was_right = text[source_] == text.back();
    tally_of(length_).note(was_right);
    if (!was_right && length_ >= long_match) lost_ = source_;
    length_ = was_right ? length_ + 1 : 0;
    ++source_;
  }
  if (text.size() < 2) return earlier_.push_back(0);
  if (std::ssize(text) >= prompt_length_ && length_ < longest_match) search(text);
  int32_t& latest = latest_[hash_of_end(text)];
  earlier_.push_back(latest);
  latest = static_cast<int32_t>(text.size());
}

Draft LookupDrafter::propose(std::span<const int32_t> text, int most) {
  latest_.resize(size_t{1} << hash_bits);
  while (earlier_.size() <= text.size()) read_last(text.first(earlier_.size()));
  Draft draft;
  double chance = 1;
  for (int index = 0; length_ != 0 && index < most; ++index) {
    // A match that reaches the end of the text repeats itself.
    const size_t place = source_ + index;
    draft.tokens.push_back(place < text.size() ? text[place] : draft.tokens[place - text.size()]);
    chance *= tally_of(length_ + index).chance();
    draft.chances.push_back(chance);
  }
  return draft;
}

}  // namespace gatefuse::engine
