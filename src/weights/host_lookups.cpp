#include "weights/host_lookups.h"

#include "backends/devices.h"
#include "base/mapped_file.h"

namespace gatefuse::weights {

HostLookups::HostLookups(const Catalog& catalog, Device& device, void* stream, int tokens, int threads)
    : device_(device), stream_(stream) {
  if (device.info().host_memory) return;
  cpu_ = open_device("cpu", {threads});
  int64_t columns = 0;
  for (const HostTable& table : catalog.host_tables)
    columns = std::max(columns, table.rows_a_token * table.rows.columns());
  staging_ = device.allocate_staging(tokens * columns * sizeof(float));
}

void HostLookups::run(const program::Lookup& lookup) {
  const Tensor& table = lookup.table;
  const int64_t tokens = lookup.keys.shape[0];
  const int64_t key_count = lookup.keys.columns();
  const int64_t row_count = lookup.out.columns() / table.columns();
  std::vector<float> keys(tokens * key_count);
  device_.download(keys.data(), lookup.keys.data, lookup.keys.bytes(), stream_);
  std::vector<int64_t> rows(tokens * row_count);
  for (int64_t token = 0; token < tokens; ++token) {
    lookup.find_rows(std::span(keys).subspan(token * key_count, key_count),
                     std::span(rows).subspan(token * row_count, row_count));
  }
  // The disk then serves all of them at once, and reads nothing around them.
  for (const int64_t row : rows)
    request_mapped_pages({table.at(row), static_cast<size_t>(table.row_bytes())});

  const Tensor found =
      Tensor::dense(cpu_ ? staging_.get() : lookup.out.data, Type::f32, {std::ssize(rows), table.columns()});
  (cpu_ ? *cpu_ : device_)
      .run(GatherRows{table, Tensor::dense(rows.data(), Type::i64, {std::ssize(rows)}), found}, {});
  if (const float scale = lookup.scale; scale != 1) {
    for (float& value : std::span(static_cast<float*>(found.data), found.rows() * found.columns()))
      value *= scale;
  }
  if (cpu_) device_.upload(lookup.out.data, found.data, found.bytes(), stream_);
}

}  // namespace gatefuse::weights
