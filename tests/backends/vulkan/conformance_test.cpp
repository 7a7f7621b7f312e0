// The conformance cases under the validation layers, on a driver that flushes f16 subnormals. A software
// device takes seconds to compile each pipeline, so these are subsets, and each keeps one device for all its
// cases. `gatefuse check` runs them all.
#include "conformance/conformance.h"

#include "mock_driver.h"

namespace gatefuse::vulkan {
namespace {

class VulkanConformance : public VulkanTest {
 protected:
  // Fails the test if the set is required and missing.
  static bool has_set(const Device& device, const std::string& kernel_set) {
    const bool present = std::ranges::count(device.info().kernel_sets, kernel_set) != 0;
    EXPECT_TRUE(present || !is_required(kernel_set)) << device.info().kernel_set_reason;
    return present;
  }

  // The cases share a device's pipelines as long as it stays open.
  static void expect_passes(const std::string& kernel_set,
                            std::initializer_list<conformance::Options> selections) {
    const Opener opener = make_opener();
    const auto device = opener({});
    if (!has_set(*device, kernel_set)) GTEST_SKIP() << device->info().kernel_set_reason;
    for (conformance::Options options : selections) {
      options.kernel_set = kernel_set;
      // lavapipe serves these, but reports a smaller heap, so test_vulkan.py runs them without the layers.
      if (options.excluded.empty()) options.excluded = "-4GiB/";
      for (const conformance::Result& result : conformance::run(opener, options).results)
        EXPECT_TRUE(result.passed) << result.name << " (" << result.kernel << "): " << result.detail;
    }
  }
};

TEST_F(VulkanConformance, BaselineMatmuls) {
  expect_passes("baseline", {{.filter = "moe_", .small = true, .excluded = "/formats/"},
                             {.filter = "expert_", .small = true, .excluded = "/formats/"},
                             {.filter = "linear/", .small = true, .excluded = "/formats/"},
                             {.filter = "/formats/Q6_K", .small = true},
                             {.filter = "/ids-"},
                             {.filter = "/many-slots/"},
                             {.filter = "linear/range-"}});
}

// All matmul operators run the same shaders.
TEST_F(VulkanConformance, BaselineFormats) {
  expect_passes("baseline", {{.filter = "expert_matmul/formats/", .small = true}});
}

TEST_F(VulkanConformance, BaselineOthers) {
  expect_passes("baseline", {{.filter = "route/"},
                             {.filter = "combine/"},
                             {.filter = "dequantize/", .small = true},
                             {.filter = "gather_rows/", .small = true},
                             {.filter = "residual_norm/", .small = true},
                             {.filter = "qk_norm_rope/", .small = true},
                             {.filter = "gated_activation/", .small = true},
                             {.filter = "hadamard/", .small = true},
                             {.filter = "split_qkv/", .small = true},
                             {.filter = "kv_append/", .small = true},
                             {.filter = "causal_conv/", .small = true},
                             {.filter = "gated_delta/", .small = true},
                             {.filter = "stream_norm/", .small = true},
                             {.filter = "transposed_matmul/rows/", .small = true},
                             {.filter = "transposed_matmul/ids-outside/", .small = true},
                             {.filter = "select_blocks/", .small = true},
                             {.filter = "accept_drafts/"},
                             {.filter = "sample/", .small = true},
                             {.filter = "sample/wide,no-tables/"},
                             {.filter = "attention/", .small = true}});
}

TEST_F(VulkanConformance, BaselineSharedExperts) {
  expect_passes("baseline", {{.filter = "moe_layer/like-qwen3.5/"}});
}

TEST_F(VulkanConformance, Dot) {
  expect_passes(
      "dot", {{.filter = "expert_gate_up/formats/", .small = true}, {.filter = "moe_layer/like-deepseek/"}});
}

// ggml keeps such activations in f32, and gatefuse promises an error that is hardly larger.
TEST_F(VulkanConformance, DotKeepsAllBitsOfAFewTokensForTheExperts) {
  const Opener opener = make_opener();
  if (!has_set(*opener({}), "dot")) GTEST_SKIP() << "no dot products";
  for (const char* filter : {"moe_layer/like-qwen2/Q4_K:Q8_0/fast/F32-F32/T1,",
                             "moe_layer/like-qwen3/Q4_K:Q6_K/fast/F32-F32/T3,"}) {
    for (const conformance::Result& result :
         conformance::run(opener, {.filter = filter, .kernel_set = "dot"}).results)
      EXPECT_LT(result.error, 2e-6) << result.name;
  }
}

TEST_F(VulkanConformance, Matrix) {
  driver.promises_subnormals = true;
  expect_passes("matrix", {{.filter = "expert_gate_up/formats/", .small = true},
                           {.filter = "moe_experts/odd-slots/"},
                           {.filter = "linear/range-tiny-weights/MXFP4"},
                           {.filter = "linear/uneven-rows/MXFP4/fast/F32-F32/T70"},
                           {.filter = "linear/zero-blocks/MXFP4/fast/F32-F32/T70"},
                           {.filter = "linear/range-subnormal-scales/Q6_K"},
                           {.filter = "linear/fused/Q6_K", .small = true},
                           {.filter = "cached_attention/", .small = true}});
}

TEST_F(VulkanConformance, MatrixRoutesInsideGateUpAndScansAPrompt) {
  driver.promises_subnormals = true;
  expect_passes("matrix", {{.filter = "moe_layer/like-qwen3.5/Q4_K:Q4_K/fast/F32-F32/T1,"},
                           {.filter = "gated_delta/fused-panel-T"}});
}

TEST_F(VulkanConformance, MatrixDecodesIntoItsElementsOrOnceForAPrompt) {
  driver.promises_subnormals = true;
  driver.change_properties = [](VkPhysicalDeviceProperties& properties) { properties.vendorID = 0x10DE; };
  expect_passes("matrix", {{.filter = "expert_gate_up/formats/Q6_K", .small = true},
                           {.filter = "expert_gate_up/formats/Q2_K", .small = true},
                           {.filter = "expert_gate_up/formats/Q4_0", .small = true},
                           {.filter = "moe_experts/odd-slots/"},
                           {.filter = "linear/uneven-rows/MXFP4/fast/F32-F32/T70"},
                           {.filter = "linear/zero-blocks/MXFP4/fast/F32-F32/T70"},
                           {.filter = "linear/prompt/"},
                           {.filter = "moe_layer/prompt/"}});
  if (IsSkipped()) return;
  // The room for decoded weights shows that those kernels ran.
  const auto device = make_opener()({.kernel_set = "matrix"});
  const auto workspace_for = [&](int64_t tokens) {
    const Tensor rows = Tensor::dense(nullptr, Type::f32, {tokens, 256});
    return device->plan(Linear{rows, Tensor::dense(nullptr, Type::q4_k, {256, 256}), {}, rows})
        .workspace_bytes;
  };
  EXPECT_GE(workspace_for(2048), workspace_for(2047) + size_t{2} * 256 * 256);
}

TEST_F(VulkanConformance, MatrixKeepsAScaleThatIsNaN) {
  driver.promises_subnormals = true;
  expect_passes("matrix", {{.filter = "linear/nan/Q8_0"}, {.filter = "linear/nan/Q6_K"}});
}

TEST_F(VulkanConformance, MatrixWithoutAPromiseOfSubnormals) {
  expect_passes("matrix", {{.filter = "linear/range-subnormal-"},
                           {.filter = "cached_attention/outside/", .small = true}});
}

TEST_F(VulkanConformance, MatrixLeavesOutTuringsAttentionUnlessNamed) {
  driver.promises_subnormals = true;
  driver.identity = {.vendor = 0x10DE, .driver = VK_DRIVER_ID_NVIDIA_PROPRIETARY, .warps = 32};
  const Opener opener = make_opener();
  if (!has_set(*opener({}), "matrix")) GTEST_SKIP() << "no cooperative matrices";
  const Tensor rows = Tensor::dense(nullptr, Type::f16, {64, 64});
  const Tensor heads = Tensor::dense(nullptr, Type::f16, {1, 64, 1, 64});
  const Attention attention{heads, heads, heads, heads};
  EXPECT_STREQ(opener({})->plan(Linear{rows, rows, {}, rows}).kernel, "tile (matrix)");
  EXPECT_STREQ(opener({})->plan(attention).kernel, "f32");
  EXPECT_STREQ(opener({.kernel_set = "matrix"})->plan(attention).kernel, "matrix");
}

TEST_F(VulkanConformance, OnTheSmallestDevice) {
  constexpr uint32_t most_groups = 3;
  driver.change_properties = [](VkPhysicalDeviceProperties& properties) {
    properties.limits.maxComputeWorkGroupCount[0] = most_groups;
    properties.limits.maxComputeWorkGroupInvocations = 128;
    properties.limits.maxComputeSharedMemorySize = 16384;
    properties.limits.maxStorageBufferRange = 4096;
  };
  driver.largest_buffer = 5000;
  driver.has_subgroup_arithmetic = false;
  expect_passes("baseline", {{.filter = "moe_experts/replay/", .small = true},
                             {.filter = "moe_layer/batches/", .small = true},
                             {.filter = "sample/ties,no-tables/"},
                             {.filter = "residual_norm/", .small = true},
                             {.filter = "cached_attention/outside/", .small = true}});
  EXPECT_EQ(driver.most_groups, most_groups);
  EXPECT_LE(driver.most_buffer_bytes, driver.largest_buffer);
}

}  // namespace
}  // namespace gatefuse::vulkan
