#include "weights/cache/link.h"

#include <cmath>
#include <thread>
#include <utility>

#include "base/file_watch.h"

namespace gatefuse::weights {
namespace {

constexpr size_t usual_half_bytes = size_t{16} << 20;
// The link starts on a batch only when the host has queued all of it.
constexpr size_t awaited_batch_bytes = size_t{32} << 20;
constexpr double largest_unseen_share = 1.0 / 16;

int64_t bytes_in(std::span<const Copy> copies) {
  int64_t bytes = 0;
  for (const Copy& copy : copies) bytes += static_cast<int64_t>(copy.bytes);
  return bytes;
}

// Views that touch or interleave, as the halves of a merged bank do, share one.
std::vector<std::span<const std::byte>> ranges_of(std::span<const Tensor> views) {
  std::vector<std::pair<const std::byte*, const std::byte*>> bounds;
  for (const Tensor& view : views)
    bounds.emplace_back(view.at() + extent(view).begin, view.at() + extent(view).end);
  std::ranges::sort(bounds);
  std::vector<std::span<const std::byte>> ranges;
  for (size_t next = 0; next < bounds.size();) {
    auto [begin, end] = bounds[next];
    for (++next; next < bounds.size() && bounds[next].first <= end; ++next)
      end = std::max(end, bounds[next].second);
    ranges.emplace_back(begin, end);
  }
  return ranges;
}

}  // namespace

Link::Link(Device& device, HostExperts& host, std::span<const Tensor> sources, bool may_pin,
           size_t least_staging_bytes)
    : device_(device), host_(host), stream_(copy_stream_of(device)) {
  if (may_pin) pin(sources);
  if (is_pinned()) return;
  half_bytes_ = std::max(usual_half_bytes, least_staging_bytes);
  staging_ = device.allocate_staging(2 * half_bytes_);
}

Link::~Link() {
  try {
    device_.synchronize(stream());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed uses no memory any more
  }
}

void Link::pin(std::span<const Tensor> sources) {
  for (const std::span<const std::byte> range : ranges_of(sources)) {
    Pin pin{map_for_pinning(range)};
    if (pin.mapping) pin.address = device_.pin({pin.mapping.get(), range.size()});
    if (!pin.address) return pins_.clear();
    pins_.emplace(range.data(), std::move(pin));
    host_.map_pages(range);
  }
}

void Link::stage(std::span<Copy> copies, size_t offset) {
  std::vector<Copy> staged;
  for (Copy& copy : copies) {
    std::byte* place = static_cast<std::byte*>(staging_.get()) + offset;
    staged.push_back({place, std::exchange(copy.from, place), copy.bytes});
    offset += staged_bytes(copy.bytes);
  }
  host_.copy(staged);
}

void Link::make_reachable(std::span<Copy> copies) {
  if (!is_pinned()) return stage(copies, 0);
  for (Copy& copy : copies) {
    const auto* from = static_cast<const std::byte*>(copy.from);
    const auto& [start, pinned] = *std::prev(pins_.upper_bound(from));
    copy.from = static_cast<const std::byte*>(pinned.address.get()) + (from - start);
  }
}

void Link::queue_reachable(std::span<const Copy> copies, bool is_awaited) {
  if (is_awaited) return device_.queue_gather(copies, stream());
  device_.queue_copies(Direction::upload, copies, stream());
}

void Link::queue(std::span<Copy> copies, bool is_awaited, Costs& costs) {
  const size_t most_bytes = !is_pinned() ? half_bytes_ : is_awaited ? awaited_batch_bytes : batch_bytes;
  while (!copies.empty()) {
    size_t count = 1;
    for (size_t used = staged_bytes(copies.front().bytes);
         count < copies.size() && (used += staged_bytes(copies[count].bytes)) <= most_bytes;)
      ++count;
    const std::span<Copy> batch = copies.first(count);
    if (is_pinned()) {
      make_reachable(batch);
    } else {
      for (; batches_.size() > 1; poll(costs)) std::this_thread::yield();
      stage(batch, (1 - half_) * half_bytes_);
    }
    poll(costs);
    if (batches_.empty()) since_start_ = since_look_ = {};
    queue_reachable(batch, is_awaited);
    batches_.push_back({probe_of(device_, stream()), bytes_in(batch)});
    half_ = 1 - half_;
    copies = copies.subspan(count);
  }
}

// The host knows when a batch arrived only if it had looked just before. Otherwise it has an upper bound.
void Link::poll(Costs& costs) {
  const size_t before = batches_.size();
  for (; !batches_.empty() && batches_.front().has_arrived(); batches_.pop_front())
    arrived_bytes_ += batches_.front().bytes;
  const double unseen = std::exchange(since_look_, {}).seconds();
  if (batches_.size() == before) return;
  const double seconds = since_start_.seconds();
  const bool is_exact = unseen < largest_unseen_share * seconds;
  if (is_exact) {
    costs.note_on_link(arrived_bytes_, seconds);
  } else {
    costs.note_on_link_within(arrived_bytes_, seconds);
  }
  if (!is_exact && !batches_.empty()) return;
  since_start_ = {};
  arrived_bytes_ = 0;
}

// The first is taken to be half done.
int64_t Link::bytes_under_way() const {
  int64_t bytes = 0;
  for (const Batch& batch : batches_) bytes += batch.bytes;
  return batches_.empty() ? 0 : bytes - batches_.front().bytes / 2;
}

void Link::finish() {
  device_.synchronize(stream());
  batches_.clear();
  arrived_bytes_ = 0;
}

double Link::measure(std::vector<Copy> copies) {
  make_reachable(copies);
  double shortest = INFINITY;
  for (int round = 0; round < 3; ++round) {
    const Stopwatch watch;
    queue_reachable(copies, true);
    device_.synchronize(stream());
    shortest = std::min(shortest, watch.seconds());
  }
  return static_cast<double>(bytes_in(copies)) / std::max(shortest, 1e-9);
}

}  // namespace gatefuse::weights
