#include "weights/cache/link.h"

#include <cmath>
#include <utility>

#include "base/file_watch.h"
#include "weights/cache/stopwatch.h"

namespace gatefuse::weights {
namespace {

constexpr size_t usual_half_bytes = size_t{16} << 20;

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
    : device_(device), host_(host), stream_(device.create_stream()) {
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

void Link::queue(std::span<Copy> copies, bool is_awaited) {
  if (is_pinned()) {
    make_reachable(copies);
    return queue_reachable(copies, is_awaited);
  }
  while (!copies.empty()) {
    size_t count = 0;
    for (size_t used = 0;
         count < copies.size() && (used += staged_bytes(copies[count].bytes)) <= half_bytes_;)
      ++count;
    half_ = 1 - half_;
    std::exchange(half_read_[half_], [] {})();
    stage(copies.first(count), half_ * half_bytes_);
    queue_reachable(copies.first(count), is_awaited);
    half_read_[half_] = device_.mark(stream());
    copies = copies.subspan(count);
  }
}

double Link::measure(std::vector<Copy> copies, bool is_awaited) {
  make_reachable(copies);
  size_t bytes = 0;
  for (const Copy& copy : copies) bytes += copy.bytes;
  double shortest = INFINITY;
  for (int round = 0; round < 3; ++round) {
    const Stopwatch watch;
    queue_reachable(copies, is_awaited);
    device_.synchronize(stream());
    shortest = std::min(shortest, watch.seconds());
  }
  return static_cast<double>(bytes) / std::max(shortest, 1e-9);
}

}  // namespace gatefuse::weights
