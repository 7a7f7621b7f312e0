// How long each way of serving a miss takes on this machine, as measured while it runs.
#pragma once

#include <array>
#include <cstdint>

namespace gatefuse::weights {

// What the CPU computes of one layer.
struct HostWork {
  int64_t bytes = 0;      // of its experts
  int64_t products = 0;   // those bytes, once for each token that chose them
  int64_t row_bytes = 0;  // of the step's sums
};

// All times are in seconds.
class Costs {
 public:
  // The CPU is taken to be about as fast as the link until it has been timed.
  explicit Costs(double link_bytes_per_second);

  double on_link(int64_t bytes) const { return static_cast<double>(bytes) * link_byte_ * link_lenience_; }
  double backlog() const { return on_link(backlog_bytes_); }  // until the link is free
  double to_send(int64_t bytes) const {
    return static_cast<double>(bytes) * sent_byte_;
  }  // the host's part in that
  double on_host(const HostWork& work) const;

  void note_backlog(int64_t bytes) { backlog_bytes_ = bytes; }
  void note_on_link(int64_t bytes, double seconds);
  void note_on_link_within(int64_t bytes, double seconds);  // they may have taken less
  void note_sending(int64_t bytes, double seconds);
  void note_on_host(const HostWork& work, double seconds);
  // A CPU or a link that seemed slow once gets another try in time.
  void note_idle_host();
  void note_idle_link();

 private:
  using Terms = std::array<double, 4>;
  Terms terms_of(const HostWork& work) const;

  double link_byte_;
  double sent_byte_ = 0;
  Terms host_rates_;  // for a call, and for each unit of the three counts
  double host_lenience_ = 1;
  double link_lenience_ = 1;
  int64_t backlog_bytes_ = 0;
};

}  // namespace gatefuse::weights
