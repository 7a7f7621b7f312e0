// The other side of the headline benchmark. A program links one implementation: ggml, or ik_llama.cpp's fork.
#pragma once

#include "chain/chain.h"

namespace gatefuse::bench {

// Some blocks as one graph.
class PeerRun {
 public:
  virtual ~PeerRun() = default;
  // Uploads the input, then gives the wall time of the graph.
  virtual double time_once() = 0;
  virtual HostTensor output() const = 0;
  virtual HostTensor ids() const = 0;
};

// A chain's weights in the peer's memory.
class PeerModel {
 public:
  virtual ~PeerModel() = default;
  // `keep_ids` adds a copy of the last block's choices, so leave it out of a timed graph.
  virtual std::unique_ptr<PeerRun> prepare(size_t first_block, size_t blocks, const HostTensor& input,
                                           bool keep_ids) const = 0;
};

const char* program_name();
// Throws if the peer cannot run on this hardware.
std::string peer_text(const DeviceInfo& ours);
// With the weights as stored, and then repacked if the peer has such a layout.
std::vector<std::unique_ptr<PeerModel>> place_for_peer(const cli::Chain& chain, const DeviceInfo& ours);

}  // namespace gatefuse::bench
