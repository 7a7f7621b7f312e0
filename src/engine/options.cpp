#include "engine/options.h"

namespace gatefuse::engine {
namespace {

template <class Own>
auto shares_of(Own& setup) {
  std::vector<decltype(setup.companions.data())> all;
  all.reserve(setup.companions.size() + 1);
  for (auto& share : setup.companions) all.push_back(&share);
  all.push_back(&setup);
  return all;
}

auto sum_over(const Setup& setup, const auto& amount_of) {
  auto sum = amount_of(setup);
  for (const Share& share : setup.companions) sum += amount_of(share);
  return sum;
}

}  // namespace

std::vector<const Share*> Setup::shares() const { return shares_of(*this); }
std::vector<Share*> Setup::shares() { return shares_of(*this); }

size_t Setup::host_layers() const {
  return sum_over(*this, [](const Share& share) { return share.placement.host_layers; });
}

int64_t Setup::cache_slots() const {
  return sum_over(*this, [](const Share& share) { return share.placement.cache.slots(); });
}

size_t Setup::cached_file_bytes() const {
  return sum_over(*this, [](const Share& share) { return share.placement.cache.file_bytes; });
}

size_t Setup::bytes_on_devices() const {
  return sum_over(*this, [](const Share& share) { return share.device_bytes(); });
}

}  // namespace gatefuse::engine
