// Embeddings that drift from row to row. Fed in order, they share experts about as the tokens of a text do.
#pragma once

#include "gguf/writer.h"

namespace gatefuse::cli {

inline constexpr int64_t walk_rows = 4096;
inline constexpr float walk_deviation = 4;

// The first rows of an embedding, in Q4_K or Q8_0.
void write_walk(Type type, int64_t columns, const gguf::Sink& sink);

}  // namespace gatefuse::cli
