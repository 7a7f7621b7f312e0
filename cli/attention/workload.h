// Seeded data for one attention benchmark, on a device.
#pragma once

#include "conformance/verdict.h"
#include "device/device.h"
#include "synthetic/host_tensor.h"

namespace gatefuse::cli {

struct AttentionShape {
  std::string name;
  int64_t sequences;
  int64_t heads;
  int64_t kv_heads;
  int64_t queries;  // of each sequence
  int64_t keys;
  int64_t size;
  bool causal;
  bool cached = false;
  int64_t window = 0;
  Type type = Type::f16;  // of the keys and values
  Type query_type = Type::f16;
  bool batch_invariant = false;
  int64_t page_tokens = 0;  // 0 for a cache without a page table
  int64_t table_width = 0;  // in pages; it is widened to hold the keys
  bool settled = false;

  // Of both products, for the keys that each query sees. A multiply-add counts as two.
  double operations() const;
  // Of the keys and values that any query sees.
  double key_bytes() const;
};

class AttentionWorkload {
 public:
  AttentionWorkload(Device& device, const AttentionShape& shape);

  // Calls to run one after the other. Over a cache, each has a layer of its own, and there are enough that
  // the device's last-level cache cannot hold them.
  const std::vector<Operation>& calls() const { return calls_; }
  // Makes the output NaN, so that a check sees only what is written afterwards.
  void spoil_output();
  // Judges some rows of the output, the first and the last among them.
  conformance::Verdict check(int64_t samples);

 private:
  // A head's keys or values that a query sees, as [1, count, 1, size].
  HostTensor seen_by(const HostTensor& cache, int64_t sequence, int64_t query, int64_t head) const;
  Tensor place(const HostTensor& content, int64_t copies = 1);

  Device& device_;
  AttentionShape shape_;
  HostTensor q_, k_, v_;
  HostTensor table_;  // without pages, each sequence has its slot as its only one
  Tensor out_;
  std::vector<Handle> memory_;
  std::vector<Operation> calls_;
};

}  // namespace gatefuse::cli
