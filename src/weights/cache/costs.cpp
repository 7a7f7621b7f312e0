#include "weights/cache/costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace gatefuse::weights {
namespace {

constexpr double learning_rate = 0.125;
// A page fault or a thread that lost its core makes one measurement far too long.
constexpr double largest_surprise = 2;

double more_lenient(double lenience) { return std::max(lenience * 0.998, 1e-3); }

}  // namespace

Costs::Costs(double link_bytes_per_second)
    : link_byte_(1 / link_bytes_per_second), host_rates_{5e-6, link_byte_ / 2, link_byte_ / 10, link_byte_} {}

Costs::Terms Costs::terms_of(const HostWork& work) const {
  return {host_rates_[0], host_rates_[1] * static_cast<double>(work.bytes),
          host_rates_[2] * static_cast<double>(work.products),
          host_rates_[3] * static_cast<double>(work.row_bytes)};
}

double Costs::on_host(const HostWork& work) const {
  if (work.bytes == 0) return 0;
  const Terms terms = terms_of(work);
  return host_lenience_ * std::accumulate(terms.begin(), terms.end(), 0.0);
}

// Nothing makes a copy seem faster than it is, so a much shorter time counts in full.
void Costs::note_on_link(int64_t bytes, double seconds) {
  const double ratio = std::max(seconds, 1e-7) / (static_cast<double>(bytes) * link_byte_);
  link_byte_ *= std::pow(std::min(ratio, largest_surprise), ratio < 1 / largest_surprise ? 1 : learning_rate);
  link_lenience_ = 1;
}

void Costs::note_on_link_within(int64_t bytes, double seconds) {
  if (seconds < static_cast<double>(bytes) * link_byte_) note_on_link(bytes, seconds);
}

void Costs::note_sending(int64_t bytes, double seconds) {
  const double measured =
      std::min(seconds / static_cast<double>(bytes), largest_surprise * (sent_byte_ + link_byte_));
  sent_byte_ += learning_rate * (measured - sent_byte_);
}

// Each rate takes the blame for its share of the estimate, and so stays positive.
void Costs::note_on_host(const HostWork& work, double seconds) {
  const Terms terms = terms_of(work);
  const double estimate = std::accumulate(terms.begin(), terms.end(), 0.0);
  const double surprise = std::log(std::clamp(seconds / estimate, 1 / largest_surprise, largest_surprise));
  for (size_t index = 0; index < terms.size(); ++index)
    host_rates_[index] *= std::exp(2 * learning_rate * surprise * terms[index] / estimate);
  host_lenience_ = 1;
}

void Costs::note_idle_host() { host_lenience_ = more_lenient(host_lenience_); }

void Costs::note_idle_link() { link_lenience_ = more_lenient(link_lenience_); }

}  // namespace gatefuse::weights
