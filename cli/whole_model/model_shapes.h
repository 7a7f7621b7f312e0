// The sizes of real models, with the types that their most popular files hold. Each is defined in shapes/.
#pragma once

#include <span>
#include <string_view>

#include "base/type.h"

namespace gatefuse::cli {

class ModelWriter;

struct ModelShape {
  const char* name = "";
  const char* architecture = "";
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t vocabulary = 0;
  int64_t context = 0;
  bool tied_head = false;
  bool has_output_norm = true;
  bool can_draft = false;  // `write` also knows the layer of an MTP head
  // Of a matrix, which is named without "blk.N." and ".weight".
  Type (*type_of)(std::string_view matrix, int64_t layer) = nullptr;
  // The architecture's own keys, and all tensors but the embedding and the head.
  void (*write)(ModelWriter& model) = nullptr;
};

// The default is the first.
std::span<const ModelShape* const> model_shapes();
const ModelShape& find_model_shape(std::string_view name);

}  // namespace gatefuse::cli
