// The CPU's share of a cached layer. The caches of all GPUs have one between them.
#pragma once

#include <mutex>

#include "base/thread_pool.h"
#include "weights/catalog.h"

namespace gatefuse::weights {

// What a layer's step has on the host. All are dense.
struct HostRows {
  int64_t tokens = 0;
  float* x = nullptr;
  int32_t* ids = nullptr;
  float* weights = nullptr;
  int32_t* places = nullptr;
  float* sums = nullptr;
  Type sum_type = Type::f32;  // or a narrower one
};

class HostExperts {
 public:
  HostExperts(const Catalog& catalog, int tokens, int threads, Arithmetic arithmetic);

  // Writes the sums over the choices whose place is -1, as the layer would add them. It spoils the other
  // rows.
  void compute(const MoeBlock& block, const HostRows& rows);
  // Between places on the host, with all threads.
  void copy(std::span<const Copy> copies);
  void map_pages(
      std::span<const std::byte> range);  // which spares the first use of each expert its page faults
  void rouse() { pool_.rouse(); }

 private:
  MoeExperts operation(const MoeBlock& block, const HostRows& rows) const;

  Arithmetic arithmetic_;
  ThreadPool pool_;
  std::unique_ptr<Device> cpu_;
  std::mutex mutex_;
  size_t workspace_bytes_ = 0;
  Handle workspace_;
};

}  // namespace gatefuse::weights
