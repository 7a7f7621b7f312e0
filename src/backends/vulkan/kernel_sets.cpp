#include "backends/vulkan/kernel_sets.h"

namespace gatefuse::vulkan {
namespace {

constexpr std::string_view emulated = "the device only emulates it";

std::string_view against_matrices(const Hardware& hardware) {
  if (hardware.is_software()) return emulated;
  if (!hardware.quirks.against_matrices.empty()) return hardware.quirks.against_matrices;
  return hardware.capabilities.keeps_subnormals ? "" : "the driver may flush small f16 values to 0";
}

}  // namespace

void list_kernel_sets(const Hardware& hardware, DeviceInfo& info) {
  std::vector<std::string> by_name_only;
  std::string& reasons = info.kernel_set_reason;
  const auto consider = [&](const char* name, std::string_view obstacle, std::string_view drawback,
                            std::string_view merit) {
    const std::string_view against = obstacle.empty() ? drawback : obstacle;
    if (info.kernel_sets.empty()) {
      reasons += join_text(reasons.empty() ? "" : "; ", against.empty() ? "" : "not ", name, ", as ",
                           against.empty() ? merit : against);
    }
    if (obstacle.empty()) (drawback.empty() ? info.kernel_sets : by_name_only).emplace_back(name);
  };
  constexpr std::string_view has_matrices = "the device has cooperative matrices";
  const std::string_view drawback = against_matrices(hardware);
  const std::string_view against_attention = hardware.quirks.against_matrix_attention;
  consider("matrix", hardware.matrix_obstacle, drawback.empty() ? against_attention : drawback, has_matrices);
  if (hardware.matrix_obstacle.empty() && !against_attention.empty())
    consider("matrix-matmul", "", drawback, has_matrices);
  consider("dot", hardware.dot_obstacle, hardware.fast_dot ? "" : emulated,
           "the device has 8-bit dot products");
  info.kernel_sets.emplace_back("baseline");
  info.kernel_sets.insert(info.kernel_sets.end(), by_name_only.begin(), by_name_only.end());
}

KernelSet kernel_set_named(std::string_view name) {
  if (name == "matrix") return KernelSet::matrix;
  if (name == "matrix-matmul") return KernelSet::matrix_matmul;
  return name == "dot" ? KernelSet::dot : KernelSet::baseline;
}

}  // namespace gatefuse::vulkan
