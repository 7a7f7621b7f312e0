// A head that predicts further tokens (MTP), or a small model, whose guesses a model then checks. Its weights
// and its state join those of that model, so that they share pages, prefixes and checkpoints.
#pragma once

#include "models/architecture.h"

namespace gatefuse::models {

struct DraftModel {
  Composer::Part part;
  Model model;
  std::shared_ptr<const gguf::File> file;  // null if it is the other model's
  bool is_recurrent = false;
  // What a token reads of weights in its layers, over what it reads in the other model's.
  double relative_size = 0;

  bool is_head() const { return part != Composer::Part::whole; }
  bool reads_all_rows() const {
    return part == Composer::Part::head;
  }  // of the other model, for a cache of its own
};

bool has_head(const gguf::File& file);
bool is_only_a_head(const gguf::File& file);
// The files named mtp-*.gguf in its folder, the likeliest first.
std::vector<std::string> heads_beside(const gguf::File& file);

// Both give the model with its drafter.
Model with_own_head(const Model& model);
// The file holds only a head, or a whole model. Throws Status::invalid_argument, with the cause, unless it
// suits.
Model with_drafter(const Model& model, std::shared_ptr<const gguf::File> file);

}  // namespace gatefuse::models
