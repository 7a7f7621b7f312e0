// What the engine's tests share.
#pragma once

#include <thread>

#include "engine/engine.h"
#include "support/decoder_helpers.h"

namespace gatefuse::engine {

// All updates of a request, joined.
inline Update finish(Engine& engine, RequestId id) {
  std::vector<Token> tokens;
  Update update;
  while (update.ending == Ending::none) {
    update = engine.poll(id, 60);
    tokens.insert(tokens.end(), update.tokens.begin(), update.tokens.end());
  }
  update.tokens = std::move(tokens);
  return update;
}

inline Update answer(Engine& engine, const Request& request) {
  return finish(engine, engine.submit(request));
}

inline Ids ids_of(const Update& update) {
  Ids ids;
  for (const Token& token : update.tokens) ids.push_back(token.id);
  return ids;
}

inline Ids joined(Ids first, const Ids& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Cancelling takes effect on the engine's thread.
inline Statistics once_idle(const Engine& engine) {
  while (true) {
    const Statistics statistics = engine.statistics();
    if (statistics.running + statistics.waiting == 0) return statistics;
    std::this_thread::yield();
  }
}

// A model in which one token's embedding is NaN.
struct Poisoned {
  static constexpr int32_t token = vocabulary - 1;

  explicit Poisoned(const Loaded& whole) : bytes(spoiled(whole)) {}

  static std::vector<std::byte> spoiled(const Loaded& whole) {
    std::vector<std::byte> copy = whole.bytes;
    const gguf::TensorInfo& embedding = *whole.file.find_tensor("token_embd.weight");
    const int64_t row_bytes = whole.file.view(embedding).row_bytes();
    std::fill_n(&copy[embedding.offset + token * row_bytes], row_bytes, std::byte{0xFF});
    return copy;
  }

  std::vector<std::byte> bytes;
  gguf::File file{bytes, "poisoned"};
  models::Model model = models::read_model(file);
};

}  // namespace gatefuse::engine
