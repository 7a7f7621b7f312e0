// Writes the fuzzers' first inputs into FOLDER/gguf and FOLDER/npy, with the project's own writers.
#include <cstdio>
#include <filesystem>

#include "base/output_file.h"
#include "models/registry.h"
#include "npy.h"
#include "support/tiny_model.h"

namespace gatefuse {
namespace {

void write_gguf_seeds(const std::filesystem::path& folder) {
  for (const models::Architecture* architecture : models::architectures(models::Use::experts)) {
    TinyModel model(architecture->name);
    if (architecture->experts && architecture->experts->routing_in_file) {
      model.set("expert_gating_func", 2U);
      model.set("expert_weights_norm", true);
      model.set("expert_weights_scale", 2.5F);
      model.set("expert_group_count", 4U);
      model.set("expert_group_used_count", 2U);
      model.set("leading_dense_block_count", 0U);
      model.set("nextn_predict_layers", 0U);
    }
    if (architecture->experts.value().shared == blocks::Shared::gated) model.merge_banks();
    model.writer().write(folder / architecture->name);
  }
  for (const uint32_t alignment : {1U, 8U, 64U}) {
    gguf::Writer small(alignment == 8 ? 2 : 3);
    small.set("general.alignment", alignment);
    small.set("split.count", uint16_t{0});
    small.set("numbers", std::vector{1.5, -2.0});
    small.set("nested", std::vector<std::vector<std::string>>{{"a", "\xc3\xa9\n"}, {}});
    const std::array<float, 9> values{};
    small.add_tensor("matrix", Tensor::dense(values.data(), Type::f32, {2, 3}));
    small.add_tensor("block", Tensor::dense(values.data(), Type::q8_0, {32}));
    small.write(folder / join_text("aligned-", alignment));
  }
}

void write_npy_seeds(const std::filesystem::path& folder) {
  int count = 0;
  for (const std::vector<int64_t>& shape : {std::vector<int64_t>{6}, {2, 3}, {1, 3, 2}}) {
    for (const std::string type : {"<f4", ">f2", "<f8"}) {
      std::string bytes = cli::npy_header(shape);
      bytes.replace(bytes.find("<f4"), type.size(), type);
      if (count % 2 == 1) bytes.replace(bytes.find("False"), 5, "True ");
      bytes.append(static_cast<size_t>(type.back() - '0') * 6, '\x3c');
      OutputFile file(folder / to_text(count++));
      file.write(bytes.data(), bytes.size());
      file.commit();
    }
  }
}

}  // namespace
}  // namespace gatefuse

int main(int argc, char** argv) try {
  const std::filesystem::path folder = argc > 1 ? argv[1] : "corpus";
  std::filesystem::create_directories(folder / "gguf");
  std::filesystem::create_directories(folder / "npy");
  gatefuse::write_gguf_seeds(folder / "gguf");
  gatefuse::write_npy_seeds(folder / "npy");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
