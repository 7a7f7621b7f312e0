// What the tests of whole models share.
#pragma once

#include <algorithm>
#include <cmath>

#include "backends/devices.h"
#include "engine/decoder.h"
#include "models/registry.h"
#include "support/remote_device.h"
#include "support/tiny_language_model.h"

namespace gatefuse::engine {

using Ids = std::vector<int32_t>;
using Logits = std::vector<float>;
inline constexpr int64_t vocabulary = TinyLanguageModel::vocabulary;
inline constexpr Arithmetic invariant{Precision::exact, true};

inline Ids text_of(int count, uint64_t seed = 3) {
  synthetic::Random random(seed);
  Ids ids(count);
  for (int32_t& id : ids) id = static_cast<int32_t>(random.below(vocabulary));
  return ids;
}

inline Logits feed(Decoder& decoder, std::span<const int32_t> ids, int sequence = 0) {
  Logits logits(ids.size() * vocabulary);
  const Feed one{sequence, ids, static_cast<int>(ids.size()), logits.data()};
  decoder.step({&one, 1});
  return logits;
}

inline Logits rows_from(const Logits& logits, int first) {
  return {logits.begin() + first * vocabulary, logits.end()};
}

// A near tie between experts may spoil a few tokens, so this is the error that three quarters stay below.
inline double typical_error(const Logits& got, const Logits& expected) {
  std::vector<double> errors;
  for (size_t first = 0; first < expected.size(); first += vocabulary) {
    double differences = 0;
    double squares = 0;
    for (size_t i = first; i < first + vocabulary; ++i) {
      differences += std::pow(got.at(i) - expected[i], 2);
      squares += std::pow(expected[i], 2);
    }
    errors.push_back(std::isfinite(differences) ? std::sqrt(differences / squares) : INFINITY);
  }
  std::ranges::sort(errors);
  return errors[errors.size() * 3 / 4];
}

struct Loaded {
  explicit Loaded(const TinyLanguageModel& tiny, uint64_t seed = 1)
      : bytes(tiny.seeded(seed).to_bytes()), file(bytes, "tiny"), model(models::read_model(file)) {}
  explicit Loaded(const std::string& architecture) : Loaded(TinyLanguageModel(architecture)) {}

  std::vector<std::byte> bytes;
  gguf::File file;
  models::Model model;
};

inline std::vector<std::byte> saved(Decoder& decoder, int sequence = 0) {
  std::vector<std::byte> state(decoder.saved_bytes(sequence));
  decoder.save(sequence, state);
  return state;
}

}  // namespace gatefuse::engine
