// How a model is put on a device, and what came of it.
#pragma once

#include <algorithm>
#include <optional>
#include <set>

#include "base/portable.h"
#include "gguf/file.h"
#include "ops/arithmetic.h"
#include "state/layout.h"
#include "weights/placement.h"

namespace gatefuse::engine {

using Gpus = std::vector<std::shared_ptr<Device>>;

// Zeros take the defaults.
struct Options {
  int context = 0;    // the trained length, or as much of it as the memory holds
  int sequences = 0;  // that run at once: 1 for a Decoder; for an Engine 16, or as many as the memory holds
  // An Engine's cache, which all its requests share, and at least the context. By default it is the context,
  // or as much as the memory holds of `sequences` contexts if that is given.
  int64_t cache_tokens = 0;
  int chunk_tokens = 0;  // the most in one step
  Type kv_type = Type::f16;
  // Whose experts stay on the CPU. By default, a cache holds the experts of a model that does not fit.
  std::optional<int> host_layers;
  size_t device_budget = 0;  // of each GPU; the free memory
  int threads = 0;           // for the experts on the host, and for copying logits
  Arithmetic arithmetic;
  weights::Progress progress;
  int page_tokens = 0;            // 128
  size_t gpu_budget = 0;          // in place of device_budget, and only if the device is a GPU
  size_t expert_cache_bytes = 0;  // for benchmarks: a cache of this size on each GPU, even if the model fits
  // For a device that nobody has named: opens the other GPUs, if it does not hold the model alone.
  std::function<Gpus()> further_gpus;

  // Who drafts for an Engine: "none", "lookup", "head" for the MTP head alone, "auto" for lookup and the head
  // if there is one, or the path of a head or a draft model, which lookup then joins.
  std::string draft = "auto";
  std::shared_ptr<const gguf::File> draft_file;  // in place of a path
  int draft_tokens = 0;  // in each round; by default they follow the acceptance and the load
};

// A head or a draft model may draw from only the first of this many parts of the vocabulary.
// With a deduced type, GCC 12 makes it read-only in some files alone, which MinGW cannot link.
inline constexpr std::array<int, 4> shortlist_parts{1, 2, 4, 8};

struct DraftSetup {
  bool looks_up = false;
  int length = 0;             // unless it follows the acceptance
  bool takes_states = false;  // each draft needs a recurrent state of its own
  // Where a step of one token costs 1: what each further token adds, and what the kernels for several add
  // once.
  double token_cost = 0;
  double several_cost = 0;
  // Of a head or a draft model:
  int vocabulary = 0;  // 0 if there is none
  bool chain_takes_state = false;
  double chain_cost = 0;      // of each draft
  std::string text = "none";  // who drafts, for people

  int shortlist(int parts) const { return std::min(round_up(divide_up(vocabulary, parts), 64), vocabulary); }
};

// What one of several GPUs has of a model.
struct Portion {
  int first_layer = 0;
  int end_layer = 0;
  size_t first_block = 0;
  size_t end_block = 0;
  weights::Catalog weights;          // in which the other GPUs' are empty
  std::set<size_t> parts_elsewhere;  // of the state
};

// What lies on one device.
struct Share {
  std::shared_ptr<Device> companion;       // null for the device that the model was given
  std::shared_ptr<const Portion> portion;  // null for the whole model
  size_t budget = 0;
  weights::Placement placement;
  size_t state_bytes = 0;    // on a CPU, only what is written of these is taken from the system
  size_t working_bytes = 0;  // the scratch memory, and the logits
  size_t scratch_bytes = 0;  // for a step's values and workspaces
  size_t largest_piece = 0;  // of the state and the working memory

  size_t device_bytes() const { return placement.device_bytes() + state_bytes + working_bytes; }
};

// The options with their defaults filled in, and the memory that they take. Its own share has the embedding,
// the last layers, the head and the drafter.
struct Setup : state::Sizes, Share {
  int64_t cache_tokens = 0;
  int chunk_tokens = 0;
  int checkpoints = 0;   // recurrent states beyond those of the sequences
  int draft_states = 0;  // and beyond those, for the drafts of one round
  int table_rows = 0;    // of the sampler's biases, masks and counts
  int threads = 0;
  Arithmetic arithmetic;
  DraftSetup drafts;

  std::vector<Share> companions;  // the GPUs with the layers before, in their order
  std::string text;               // one line for people: what lies where, and the context

  // Of one pass through the head.
  int logit_rows() const { return std::min(std::clamp(sequences, 64, 256), chunk_tokens); }

  // In the order of the layers.
  std::vector<const Share*> shares() const;
  std::vector<Share*> shares();
  // Over all of them:
  size_t host_layers() const;
  int64_t cache_slots() const;
  size_t cached_file_bytes() const;
  size_t bytes_on_devices() const;
};

}  // namespace gatefuse::engine
