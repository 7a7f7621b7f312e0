#include "program/uploads.h"

#include <algorithm>
#include <utility>

#include "base/portable.h"

namespace gatefuse::program {

Uploads::Uploads(Device& device, void* stream)
    : device_(device),
      stream_(stream),
      staging_(device.info().host_memory ? nullptr : device.allocate_staging(2 * half_bytes)) {}

void Uploads::add_bytes(std::byte* to, std::span<const std::byte> bytes) {
  if (!staging_) return device_.upload(to, bytes.data(), bytes.size(), stream_);
  while (!bytes.empty()) {
    if (used_ == half_bytes) change_halves();
    const size_t size = std::min(bytes.size(), half_bytes - used_);
    std::byte* staged = static_cast<std::byte*>(staging_.get()) + half_ * half_bytes + used_;
    std::copy_n(bytes.begin(), size, staged);
    copies_.push_back({to, staged, size});
    used_ += round_up(size, size_t{16});
    to += size;
    bytes = bytes.subspan(size);
  }
}

void Uploads::flush() {
  if (!copies_.empty()) device_.queue_copies(Direction::upload, std::exchange(copies_, {}), stream_);
}

void Uploads::change_halves() {
  flush();
  std::exchange(other_half_read_, device_.mark(stream_))();
  half_ = 1 - half_;
  used_ = 0;
}

}  // namespace gatefuse::program
