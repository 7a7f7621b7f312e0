// The way of experts from their file to a GPU. The GPU reads the mapped file itself if that can be pinned,
// and otherwise the host's threads put the experts into staging memory first.
#pragma once

#include <deque>
#include <map>

#include "device/streams.h"
#include "weights/cache/costs.h"
#include "weights/cache/host_experts.h"
#include "weights/cache/stopwatch.h"

namespace gatefuse::weights {

class Link {
 public:
  // Enough to keep the link busy while the host queues the next, and soon out of the way of urgent copies.
  static constexpr size_t batch_bytes = size_t{8} << 20;

  // `sources` are all that will be copied. With `may_pin` false, they stay free to leave the host's memory.
  Link(Device& device, HostExperts& host, std::span<const Tensor> sources, bool may_pin,
       size_t least_staging_bytes);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();

  bool is_pinned() const { return !pins_.empty(); }
  // Copies run beside the step's own stream, unless this is null.
  void* stream() const { return stream_.get(); }
  // Of the copies that make_reachable() takes at once, with staged_bytes() for each.
  size_t reachable_bytes() const { return is_pinned() ? SIZE_MAX : 2 * half_bytes_; }
  static size_t staged_bytes(size_t bytes) { return round_up(bytes, size_t{256}); }

  // Changes where the copies come from to memory that the GPU reaches. No earlier copy may be under way.
  void make_reachable(std::span<Copy> copies);
  // With `is_awaited`, the GPU has nothing else to do until they are made.
  void queue(std::span<Copy> copies, bool is_awaited, Costs& costs);
  // Looks which of the queued batches have arrived, and tells the costs how long they took.
  void poll(Costs& costs);
  // As of the last look:
  size_t batches_under_way() const { return batches_.size(); }
  int64_t bytes_under_way() const;
  void finish();  // waits for all
  // Makes the copies a few times, and gives the bytes a second of the link alone.
  double measure(std::vector<Copy> copies);

 private:
  struct Pin {
    std::shared_ptr<const std::byte> mapping;
    Handle address;
  };

  struct Batch {
    Probe has_arrived;
    int64_t bytes;
  };

  void pin(std::span<const Tensor> sources);
  void queue_reachable(std::span<const Copy> copies, bool is_awaited);
  void stage(std::span<Copy> copies, size_t offset);

  Device& device_;
  HostExperts& host_;
  Handle stream_;
  std::map<const std::byte*, Pin> pins_;  // by their starts on the host
  // The host fills one half while the GPU reads the other.
  size_t half_bytes_ = 0;
  Handle staging_;
  size_t half_ = 0;

  std::deque<Batch> batches_;
  Stopwatch since_look_;
  // The link has been busy since a time that is known, and so much has arrived since.
  Stopwatch since_start_;
  int64_t arrived_bytes_ = 0;
};

}  // namespace gatefuse::weights
